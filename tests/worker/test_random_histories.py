"""Random series of runs, ranges, kills, edits and restores in every format, against a model of the data.

RECAPTION_HISTORIES=N tries N seeds for each case.
"""

import os
import random
import re
from contextlib import suppress

import pytest

from tests.data_sets import FORMATS, Data, make_rows, visible
from tests.fakes import Crash, FakeGenerator, crashing_at, rewritten, stopping_at

SEEDS = range(int(os.environ.get("RECAPTION_HISTORIES", 1)))
PROMPTS, OTHER = "ABC", "other.txt"
MODES = (["--overwrite"],) * 3 + (["--overwrite", "--retry-failed"], ["--retry-failed"], ["--recheck"], [])
LOOP = " ".join(["over and over"] * 12)  # Inherited text that --recheck redoes.


class World:
    """A data set, and what we know of it without reading our own state."""

    def __init__(self, folder, kind, where, seed, monkeypatch):
        self.folder, self.kind, self.monkeypatch = folder, kind, monkeypatch
        self.random = random.Random(f"{kind} {where} {seed}")
        pick = self.pick = self.random.choice
        rows = make_rows(*(f"{pick(['Dog', 'Dog', 'MUTE', 'SHY'])} {pick('abc')}" for _ in range(7)))
        self.field = "caption" if where == "in place" else "short"
        if where != "in place":
            rows = [row | pick([{}, {"short": f"Old {row['id']}"}, {"short": LOOP}]) for row in rows]
        self.data = Data(folder.path, kind).write(rows)
        self.input_bytes = visible(folder.path)
        self.originals = {row["id"]: row for row in rows}  # As they would be had we never run.
        self.sources = {row["id"]: {row["caption"]} for row in rows}  # All that each has had.
        self.output_key = self.data.source if where == "in place" else self.field
        self.place = ()
        if where == "save_dir":
            self.place, self.data = ("--save_dir", folder.path / "out"), Data(folder.path / "out", kind)
        ids = pick([(), ("--id_key", "id")]) if kind not in ("txt", "tar") else ()
        if kind == "nested":  # A clip that moves gets another video, so its witnesses change too.
            ids = ("--id_key", "id")
        self.flags = (*self.place, *self.data.flags, *ids, "--caption_key", self.data.source)
        self.rewrite("--prompt", "A", "--end", 1)

    def rewrite(self, *flags, generator=None):
        generator = generator or FakeGenerator()
        try:
            return self.folder.rewrite(
                *self.flags, "--output_key", self.output_key, *flags, generator=generator
            )
        finally:
            assert set(generator.captions) <= {row["caption"] for row in self.originals.values()}

    def restore(self, *flags):
        return self.folder.restore(*self.place, "--output_key", self.output_key, *flags)

    def some_flags(self):
        start = self.random.randrange(6)
        span = self.pick([(), (), ("--start", start), ("--start", start, "--end", start + 3)])
        return "--prompt", self.pick(PROMPTS), *self.pick(MODES), *span

    def run(self):
        step = self.pick([1, 2, 3])
        with suppress(Crash):
            generator = self.pick([FakeGenerator(), stopping_at(step), crashing_at(step)])
            outcome = self.rewrite(*self.some_flags(), generator=generator)
            assert not outcome.errors or "other settings" in outcome.err

    def kill_among_renames(self):
        left, rename = self.random.randrange(6), os.replace

        def replace(*paths):
            nonlocal left
            if (left := left - 1) < 0:
                raise Crash
            rename(*paths)

        with self.monkeypatch.context() as patch, suppress(Crash):
            patch.setattr(os, "replace", replace)
            self.pick([self.run, self.run, self.restore, self.write_other_field])()

    def finish_a_range(self):
        start, prompt = self.random.randrange(6), self.pick(PROMPTS)
        outcome = self.rewrite("--prompt", prompt, "--overwrite", "--start", start, "--end", start + 3)
        assert outcome.code in (0, 3)
        for row in self.data.read()[start : start + 3]:
            self.check_final(row, prompt)

    def run_and_undo(self):
        self.rewrite("--prompt", "A", "--overwrite")
        before = self.data.read()
        with suppress(Crash):
            self.rewrite("--prompt", "D", "--overwrite", generator=self.pick([None, crashing_at(2)]))
        assert (self.restore().code, self.data.read()) == (0, before)

    def undo(self):
        assert self.restore().code == 0

    def write_other_field(self):
        """In place, its sources may be our captions."""
        self.folder.rewrite(*self.flags, "--output_key", OTHER)

    def edit(self):
        """Another program changes a source, or adds, drops and moves rows."""
        if self.kind == "tar" or (self.place and self.kind == "txt"):
            return
        rows, name = self.data.read(), f"r{100 + len(self.sources)}"
        if self.kind == "txt" or self.pick([True, False]):
            row = self.pick(rows)
            row["caption"] = self.originals[row["id"]]["caption"] = f"Edit {self.random.random():.6f}"
            self.sources[row["id"]].add(row["caption"])
        else:
            self.random.shuffle(rows)
            del self.originals[rows.pop()["id"]]
            self.originals[name], self.sources[name] = {"id": name, "caption": "Dog a"}, {"Dog a"}
            rows.insert(self.random.randrange(len(rows)), dict(self.originals[name]))
        self.data.write([{"id": row["id"], "caption": row["caption"]}] if self.kind == "txt" else rows)

    def check(self):
        """No row is lost, and each holds its own old value or a caption of its own source."""
        rows = self.data.read()
        assert sorted(row["id"] for row in rows) == sorted(self.originals)
        for row in rows:
            original, prompts = self.originals[row["id"]], f"{PROMPTS}D"
            ours = {rewritten(source, prompt) for source in self.sources[row["id"]] for prompt in prompts}
            lost_to_undo = () if self.field == "caption" else (None,)
            assert greedy(row.get(self.field)) in {original.get(self.field), *ours, *lost_to_undo}
            assert self.field == "caption" or row["caption"] == original["caption"]
        assert sum(self.folder.counts(*self.place, *self.data.flags, "--output_key", self.output_key)) == 7
        assert not self.place or visible(self.folder.path) == self.input_bytes

    def check_final(self, row, prompt):
        source = self.originals[row["id"]]["caption"]
        done, failed = rewritten(source, prompt), source if self.field == "caption" else None
        allowed = {"MUTE": [failed], "SHY": [failed, done]}.get(source.split()[0], [done])
        assert greedy(row.get(self.field)) in allowed


def greedy(text):
    """A retry starts with other words."""
    return text and re.sub(r"^(This|That|It also) has", "It has", text)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("kind", "where"),
    [
        (kind, where)
        for kind in FORMATS
        for where in ("beside", "in place", "save_dir")
        if (kind, where) != ("tar", "in place")
    ],
)
def test_any_history_ends_in_the_right_captions_and_can_be_undone(folder, monkeypatch, kind, where, seed):
    world = World(folder, kind, where, seed, monkeypatch)
    common = [world.run, world.kill_among_renames, world.edit]
    rare = [world.finish_a_range, world.run_and_undo, world.undo, world.write_other_field]
    for _ in range(12):
        action = world.pick(common * 2 + rare)
        print(action.__name__)  # Shown on a failure.
        action()
        world.check()

    world.rewrite("--prompt", "Last", "--overwrite")
    for row in world.data.read():
        world.check_final(row, "Last")
    assert world.rewrite("--prompt", "Last", "--overwrite").loads == 0
    others = world.data.column(OTHER)
    assert world.restore("--run", 1).code == 0
    assert world.data.column(OTHER) == others
    rows = [{name: value for name, value in row.items() if name != OTHER} for row in world.data.read()]
    assert rows == [world.originals[row["id"]] for row in rows]
