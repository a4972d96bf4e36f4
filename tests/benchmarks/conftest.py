import json
import sys
from pathlib import Path

import pytest

from benchmarks.peers.engines import Engine


class Fakes:
    def __init__(self, log):
        self._log = log

    def __call__(self, name="peer", alternatives=None, **settings):
        command = [sys.executable, str(Path(__file__).with_name("fake_arm.py"))]
        return Engine(name, command, {"name": name, "log": str(self._log)}, settings, alternatives or {})

    def jobs(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]


@pytest.fixture
def fake(tmp_path):
    return Fakes(tmp_path / "jobs")


@pytest.fixture
def captions(tmp_path):
    path = tmp_path / "captions.jsonl"
    rows = (json.dumps({"caption": f"A red boat lies at pier {number}."}) for number in range(12))
    path.write_text("\r\n".join(rows) + "\r\n\r\n", "utf-8-sig")
    return path
