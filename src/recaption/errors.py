"""Errors whose message is written for the user: one line that names the cause."""

import signal

__all__ = ["InputError", "RecaptionError"]


class RecaptionError(Exception):
    """The base of our errors. Commands print the message, without a traceback."""


class InputError(RecaptionError, ValueError):
    """A bad argument, model or input. Commands exit with 2."""


class UnavailableError(RecaptionError):
    """Something that the job needs is away for now, and nothing is lost. Commands exit with 75."""


class FaultError(RecaptionError):
    """Something broke through no fault of the user's, and we know what. Commands exit with 1."""


class CrashError(FaultError):
    """A process of ours has crashed, perhaps on its input. A kill is no crash: preemption looks the same."""


def is_crash_status(code: int) -> bool:
    """Of a child process, as `subprocess` gives it."""
    fatal = signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP
    return code > 0 or -code in fatal
