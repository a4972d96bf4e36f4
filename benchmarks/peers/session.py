"""One engine, loaded in a process of its own."""

import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from .arm import Json
from .engines import Engine
from .install import NO_TELEMETRY

_ROOT = Path(__file__).parents[2]
_POLL_SECONDS = 0.1


class EngineError(Exception):
    pass


class Session:
    def __init__(self, engine: Engine, context: int, threads: int) -> None:
        if missing := [path for path in engine.needs if not path.exists()]:
            raise EngineError(f"not set up: there is no {missing[0]}")
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                engine.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | NO_TELEMETRY | {"PYTHONPATH": str(_ROOT)},
                start_new_session=True,  # So that a server which it starts ends with it.
            )
        shared = {"context": context, "threads": threads, "scratch": self._scratch.name}
        try:
            self.about: Json = self.ask(engine.spec | shared | {"settings": engine.settings})
        except BaseException:
            self.close()
            raise

    def ask(self, message: Json, is_late: Callable[[], bool] = lambda: False) -> Any:
        """Its reply, or None once `is_late`."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None
        assert replies is not None
        with suppress(BrokenPipeError):
            requests.write(json.dumps(message).encode() + b"\n")
            requests.flush()
        while not select.select([replies], [], [], _POLL_SECONDS)[0]:
            if is_late():
                return None
        if line := replies.readline():
            return json.loads(line)
        code = self._process.wait()
        last_words = self._log.read_text(errors="replace").strip().splitlines()[-3:]
        raise EngineError(f"it ended with code {code}: {' '.join(' '.join(last_words).split())}")

    def cpu_seconds(self) -> float:
        process = psutil.Process(self._process.pid)
        return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))

    def clock(self, cpu: bool) -> float:
        return self.cpu_seconds() if cpu else time.perf_counter()

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(BrokenPipeError), self._process:  # Closes its pipes, and waits.
            pass
        self._scratch.cleanup()
