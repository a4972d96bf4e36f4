"""What can go wrong with a shard, sorted by what the caller should do about it."""

from recaption.errors import RecaptionError, UnavailableError


class ShardError(RecaptionError):
    """This shard cannot be used. It is left as it is, and the others go on."""


class BrokenShardError(ShardError):
    """This shard does not parse, so its backup may take its place."""


class StaleReadError(ShardError):
    """Another machine replaced a file that we had open, which NFS does not keep for us. Read it again."""


class LockedError(RecaptionError):
    """Another process owns the shard, or is writing it. Try again later."""


class WriteError(RecaptionError):
    """The disk is full or read-only. The job stops, since further results could not be kept."""


class StaleWriteError(WriteError, UnavailableError):
    """Another machine removed a file that we had open, so it has our lock. The next run finds out more."""
