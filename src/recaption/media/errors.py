"""The fault of one picture or video, which fails alone."""

from recaption.errors import InputError


class MediaError(InputError):
    """`reason` is a stable word: broken_media, unsupported_media, unreadable_media, too_large, no_frames."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)  # Both, so that it can cross between processes.
        self.reason = reason

    def __str__(self) -> str:
        return str(self.args[1])
