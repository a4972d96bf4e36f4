"""The file formats of shards, behind the one interface in `base`. They see streams, never paths."""

__all__: list[str] = []
