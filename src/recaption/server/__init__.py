"""The HTTP service. Its interface is the `recaption serve` command and the routes in docs/server.md."""

__all__: list[str] = []
