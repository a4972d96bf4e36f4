"""A worker's process, as whoever starts it sees it: the coordinator, or a Ray actor."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path

from recaption.errors import is_crash_status
from recaption.worker.launch.messages import Event, Gone, Order
from recaption.worker.report import ExitCode
from recaption.worker.stop import SIGNALS

Deliver = Callable[[Event], None]

_EXIT_SECONDS = 10.0


class WorkerProcess:
    def __init__(self, deliver: Deliver, cpus: Sequence[int] = (), folder: str | None = None) -> None:
        """A thread of its own calls `deliver`, the last time with `Gone`."""
        self._channel, theirs = Pipe()
        self._sending = threading.Lock()
        command = [sys.executable, "-P", "-X", "faulthandler", "-m", "recaption.worker.launch.child"]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # Inherited, until its handlers are set.
        try:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), *map(str, cpus)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        threading.Thread(target=self._relay, args=[deliver], name="recaption-events", daemon=True).start()

    def send(self, order: Order) -> None:
        with self._sending, suppress(OSError):  # Its death is about to be delivered.
            self._channel.send(order)

    def kill(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # Its locks and its card are free only then.
            self._process.wait(_EXIT_SECONDS)

    def _relay(self, deliver: Deliver) -> None:
        memory_kills, last_words = _memory_kills(), None
        try:
            with suppress(EOFError, OSError):
                while True:
                    if isinstance(event := self._channel.recv(), Gone):
                        last_words = event
                    else:
                        deliver(event)
                    memory_kills = _memory_kills()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        finally:
            self.kill()
            with self._sending:
                self._channel.close()
            deliver(last_words or cause_of_death(self._process.returncode, _memory_kills() > memory_kills))


def cause_of_death(code: int | None, memory_ran_out: bool) -> Gone:
    """A SIGKILL is how a job is preempted, so it is a crash only if the kernel has just killed for memory."""
    if code is None or code in (ExitCode.DONE, ExitCode.WORK_REMAINS):
        return Gone("stopped")
    if code > 0:
        return Gone(f"exit status {code}", is_crash=True)
    if -code == signal.SIGKILL and memory_ran_out:
        return Gone("killed for lack of memory", is_crash=True)
    return Gone(f"signal {-code}, {signal.strsignal(-code)}", is_crash=is_crash_status(code))


def _memory_kills() -> int:
    """How many processes Linux has killed for memory since it started, in any container."""
    with suppress(OSError):
        if found := re.search(rb"^oom_kill (\d+)", Path("/proc/vmstat").read_bytes(), re.MULTILINE):
            return int(found[1])
    return 0
