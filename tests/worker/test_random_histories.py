"""Random series of runs, stops, crashes, edits and restores, against invariants that hold for all."""

import random
from contextlib import suppress

import pytest

from tests.fakes import FIELD, SOURCE, Crash, FakeGenerator, crashing_at, rewritten, stopping_at


@pytest.mark.parametrize("field", [FIELD, SOURCE])
@pytest.mark.parametrize("seed", range(8))
def test_any_history_ends_in_the_right_captions_and_can_be_undone(folder, field, seed):
    pick = random.Random(seed).choice
    sources = {str(index): f"{pick(['Dog', 'Cat', 'MUTE'])} {index}" for index in range(7)}
    folder.write(sources)
    flags = ("--output_key", field, "--overwrite")
    folder.rewrite(*flags)

    for step in range(12):
        action = pick(["run", "run", "run", "edit", "restore", "other field"])
        if action == "run":
            generator = pick([FakeGenerator(), stopping_at(pick([1, 2, 3])), crashing_at(pick([1, 2, 3]))])
            with suppress(Crash):
                folder.rewrite(
                    *flags, "--prompt", pick("ABC"), *pick([(), ("--retry-failed",)]), generator=generator
                )
            assert set(generator.captions) <= set(sources.values())
        elif action == "edit":
            key = pick(list(sources))
            sources[key] = f"Edit {step}"
            folder.edit(key, SOURCE, sources[key])
        elif action == "restore":
            assert folder.restore("--output_key", field).code == 0
        else:
            folder.rewrite("--output_key", "other")
        assert sum(folder.counts("--output_key", field)) == 7

    folder.rewrite(*flags, "--prompt", "Last")
    done = {key: rewritten(source, "Last") for key, source in sources.items() if "MUTE" not in source}
    assert folder.column(field) == (sources | done if field == SOURCE else done)
    folder.restore("--output_key", field, "--run", 1)
    assert (folder.column(SOURCE), folder.column(FIELD)) == (sources, {})
