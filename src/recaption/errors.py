"""Errors whose message is written for the user: one line that names the cause."""

__all__ = ["InputError", "RecaptionError"]


class RecaptionError(Exception):
    """The base of our errors. Commands print the message, without a traceback."""


class InputError(RecaptionError, ValueError):
    """A bad argument, model or input. Commands exit with 2."""


class UnavailableError(RecaptionError):
    """Something that the job needs is away for now, and nothing is lost. Commands exit with 75."""


class FaultError(RecaptionError):
    """Something broke through no fault of the user's, and we know what. Commands exit with 1."""
