"""An engine whose settings say how it behaves. It logs its jobs, and takes each word for a token."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.peers.arm import Answer, Arm, serve


class Fake(Arm):
    def __init__(self, spec):
        self._name, self._log, self._settings = spec["name"], Path(spec["log"]), spec["settings"]
        self._jobs, self._now = 0, 0.0
        time.perf_counter = lambda: self._now  # So that no test depends on a real time.
        print("A library's chatter")
        if self._settings.get("fault") == "load":
            raise SystemExit("cannot load the model")

    def about(self):
        return {"version": "1", "weights": "int8"}

    def generate(self, prompts, max_tokens, exact):
        self._jobs += 1
        fault = self._settings.get("fault") if self._jobs > 1 else None
        pid = os.getpid()
        if fault == "hang":
            pid = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid
        with self._log.open("a") as log:
            print(json.dumps({"name": self._name, "pid": pid, "prompts": prompts}), file=log)
        while fault == "hang":
            pass
        if fault == "crash":
            raise MemoryError("no room")
        self._now += self._settings.get("seconds", 100) + self._settings.get("extra", 0)
        answers = [
            Answer(
                "" if fault == "blank" else "A secret.",
                len(prompt.split()) + (fault == "template"),
                max_tokens - (fault == "short") + (fault == "long"),
            )
            for prompt in prompts
        ]
        return answers[fault == "missing" :]

    def counters(self):
        return {"native_seconds": 0.96 * self._now}


if __name__ == "__main__":
    serve(Fake)
