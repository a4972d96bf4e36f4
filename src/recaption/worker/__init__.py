"""The shard worker: what `recaption rewrite`, `status` and `restore` do. Its Python names are private."""

__all__: list[str] = []
