"""On a file server each of these calls can be a round trip, and hundreds of workers make them at once."""

import io
import os

import pytest


@pytest.mark.parametrize(
    ("command", "flags", "most"),
    [
        ("status", ["--quick"], 3),
        ("status", [], 10),
        ("rewrite", [], 5),
        ("rewrite", ["--num-chunks", 9, "--chunk-idx", 0], 0),  # It is another worker's.
    ],
)
def test_a_finished_shard_costs_few_look_ups(folder, monkeypatch, command, flags, most):
    for number in range(9):
        folder.write(1, f"shard-{number}.json")
    folder.rewrite()
    paths = []

    def counting(call):
        return lambda path, *args, **options: paths.append(str(path)) or call(path, *args, **options)

    for module, name in ((os, "stat"), (os, "lstat"), (os, "open"), (os, "listdir"), (io, "open")):
        monkeypatch.setattr(module, name, counting(getattr(module, name)))
    assert getattr(folder, command)(*flags).code == 0
    assert any("shard-0.json" in path for path in paths)
    assert sum("shard-7.json" in path for path in paths) <= most
