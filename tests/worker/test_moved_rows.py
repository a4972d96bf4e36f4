"""Rows without keys, which another program inserts, removes, reorders and edits."""

import random

import pytest

from tests.data_sets import POSITIONAL, Data, make_rows
from tests.fakes import FIELD, FakeGenerator, rewritten

IN_PLACE = ("--caption_key", "caption", "--output_key", "caption")
LONG = "one two three four five six seven eight nine ten"  # The fake model reads no further.


def shaken(rows, pick, step):
    rows = list(rows)
    pick.shuffle(rows)
    rows.pop()
    rows.insert(pick.randrange(len(rows)), {"id": f"new{step}", "caption": f"Bird {step}"})
    return rows


@pytest.mark.parametrize("kind", POSITIONAL)
@pytest.mark.parametrize("ids", [(), ("--id_key", "id")])
@pytest.mark.parametrize("in_place", [False, True])
def test_each_row_keeps_its_own_caption_and_gets_its_own_value_back(folder, kind, ids, in_place):
    pick, field = random.Random(f"{kind}{ids}{in_place}"), "caption" if in_place else FIELD
    # Rows that have equal sources, or that will have equal captions, differ in what is replaced.
    rows = make_rows(*(f"{LONG} {index}" if index % 2 else f"Dog {index % 4}" for index in range(12)), "MUTE")
    rows = rows if in_place else [row | {FIELD: f"Old {row['id']}"} for row in rows]
    originals = {row["id"]: row for row in rows}
    data, flags = Data(folder.path, kind).write(rows), (*ids, *IN_PLACE * in_place, "--overwrite")

    def shake(step):
        data.write(rows := shaken(data.read(), pick, step))
        originals[f"new{step}"] = next(row for row in rows if row["id"] == f"new{step}")

    folder.rewrite(*flags, generator=FakeGenerator(on_poll=lambda step: step == 3 and shake(0)))
    for step, prompt in enumerate("AB", 1):
        shake(step)
        folder.crash(3, *flags, "--prompt", prompt)
        shake(10 + step)
        folder.rewrite(*flags, "--prompt", prompt)
        for row in data.read():
            source = originals[row["id"]]["caption"]
            assert source == "MUTE" or row[field] == rewritten(source, prompt)
    shake(99)
    assert folder.rewrite(*flags, "--prompt", "B").generator.captions == ["Bird 99"]
    assert folder.restore("--run", 1).code == 0
    assert data.read() == [originals[row["id"]] for row in data.read()]


def test_journalled_rows_are_not_redone_when_a_row_is_put_before_them(folder):
    data = Data(folder.path, "jsonl").write(make_rows(6))
    folder.crash(3)
    data.write([{"caption": "A cat"}, *data.read()])
    assert len(folder.rewrite().generator.requests) == 3
    assert data.column(FIELD) == list(map(rewritten, data.column("caption")))


def test_a_new_source_that_reads_like_our_caption_is_not_taken_for_it(folder):
    data = Data(folder.path, "jsonl").write(rows := make_rows("A dog"))
    folder.rewrite(*IN_PLACE)
    data.write([new := {"id": "new", "caption": rewritten("A dog")}, *data.read()])
    assert folder.rewrite(*IN_PLACE).generator.captions == [new["caption"]]
    folder.restore()
    assert data.read() == [new, *rows]


def test_equal_rows_with_no_other_field_get_their_originals_back_in_order(folder):
    data = Data(folder.path, "jsonl").write(rows := [{"caption": f"{LONG} {index}"} for index in range(4)])
    folder.rewrite(*IN_PLACE)
    data.write([{"caption": "A cat"}, *data.read()])
    folder.restore()
    assert data.read()[1:] == rows


def test_an_edited_source_is_noticed_in_a_row_that_also_moved(folder):
    data = Data(folder.path, "jsonl").write(make_rows(3))
    folder.rewrite()
    data.write([data.read()[2] | {"caption": "A cat"}, *data.read()[:2]])
    assert folder.rewrite().generator.captions == ["A cat"]


@pytest.mark.parametrize("moved", [False, True])
def test_rows_that_can_no_longer_be_told_apart_are_never_guessed_at(folder, moved):
    data = Data(folder.path, "jsonl").write(rows := make_rows(f"{LONG} a", f"{LONG} b", "A dog"))
    folder.rewrite(*IN_PLACE)
    data.write([row | {"id": row["id"].upper()} for row in data.read()][:: -1 if moved else 1])
    assert folder.rewrite(*IN_PLACE).loads == 0
    restored = folder.restore()
    if moved:
        assert (restored.code, "2 rows stayed" in restored.out) == (3, True)
        assert data.column("caption") == ["A dog", rewritten(LONG), rewritten(LONG)]
    else:
        assert (restored.code, data.column("caption")) == (0, [row["caption"] for row in rows])


@pytest.mark.parametrize("witness", ["id", "language"])
def test_a_failed_row_with_an_edited_source_gets_its_old_text_back_if_a_witness_is_its_alone(folder, witness):
    rows = [{witness: row.get(witness, "en"), "caption": row["caption"]} for row in make_rows("Dog", "MUTE")]
    data = Data(folder.path, "jsonl").write([rows[0], rows[1] | {FIELD: "Old"}])
    folder.rewrite("--overwrite")
    data.write([data.read()[0], rows[1] | {"caption": "A cat"}])
    folder.restore()
    assert data.column(FIELD) == [None, "Old" if witness == "id" else None]
