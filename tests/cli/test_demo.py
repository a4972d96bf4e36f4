import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fakes import SOURCE, make_model

ROOT = Path(__file__).parents[2]


def test_the_demo_prints_before_and_after_and_leaves_the_example_alone(tmp_path, monkeypatch, capfd):
    def run_on_the_fake_model(command, run=subprocess.run, **options):
        return run([sys.executable, "-m", "tests.fakes", *command[3:]], cwd=ROOT, **options)

    example = ROOT / "examples" / "shard-000000.json"
    before = example.read_bytes()
    monkeypatch.setattr(subprocess, "run", run_on_the_fake_model)
    monkeypatch.setattr(sys, "argv", ["demo.py", "--model", str(make_model(tmp_path / "model"))])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    out = capfd.readouterr().out
    assert all(f"before: {row[SOURCE][:40]}" in out for row in json.loads(before).values())
    assert (out.count("after:  It has"), example.read_bytes()) == (6, before)
