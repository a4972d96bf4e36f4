"""Shards and all that is stored beside them: journal, undo, manifest, backup, settings and locks.

Knows no model. The stored formats are public and described in docs/shards.md; the Python names are not.
"""

__all__: list[str] = []
