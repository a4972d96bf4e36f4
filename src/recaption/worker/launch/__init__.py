"""Many workers on one job: who takes which rows, and the processes or Ray actors that do them."""

__all__: list[str] = []
