"""The flags and the CSV of SGLang's video example."""

import csv

import pytest

from tests.fakes import FIELD, rewritten, run_command
from tests.sighted import MUTE, SEEN, FakeSighted, described, interrupted_after, video


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results"


@pytest.fixture
def chunk(gallery, out):
    def chunk(index=None, count=None, *flags, generator=None):
        share = () if count is None else ("--num-chunks", count, "--chunk-idx", index)
        usual = ("--video-dir", gallery.path, "--save-dir", out, "--model-path", gallery.vision_model)
        return run_command("caption", *usual, *share, *flags, generator=generator or FakeSighted())

    return chunk


def table(out, index=0):
    with (out / f"final_results_chunk_{index}.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["video_name", "answer"]
    return [tuple(row) for row in rows]


def put_videos(gallery, *shades):
    gallery.put({f"{shade:02}.mp4": video(shade) for shade in shades})
    return [(f"{shade:02}.mp4", described(shade)) for shade in shades]


@pytest.mark.parametrize(("videos", "sizes"), [(15, [2] * 7 + [1]), (3, [1] * 3 + [0] * 5)])
def test_every_video_is_in_one_of_8_chunks(gallery, chunk, out, videos, sizes):
    expected = put_videos(gallery, *range(videos))
    gallery.put({"poster.png": 99})
    before = gallery.files()
    assert [chunk(index, 8, "--port", 30000).code for index in reversed(range(8))] == [0] * 8
    tables = [table(out, index) for index in range(8)]
    assert ([row for rows in tables for row in rows], list(map(len, tables))) == (expected, sizes)
    assert gallery.files() == before


def test_a_video_that_comes_between_two_chunks_is_in_one_of_them(gallery, chunk, out):
    expected = put_videos(gallery, 10, 20, 30, 40)
    chunk(0, 2)
    expected += put_videos(gallery, 1, 2, 50)
    assert [len(chunk(index, 2).generator.requests) for index in (1, 0)] == [3, 2]
    assert table(out, 0) + table(out, 1) == sorted(expected)


def test_the_csv_appears_only_when_its_chunk_is_finished(gallery, chunk, out):
    expected = put_videos(gallery, *range(5))
    assert chunk(generator=interrupted_after(2)).code == 75
    assert not list(out.glob("*.csv"))
    assert len(chunk().generator.requests) == 3
    assert table(out) == expected
    (out / "final_results_chunk_0.csv").unlink()
    assert (chunk().loads, table(out)) == (0, expected)


def test_a_failed_video_is_named_and_gets_no_empty_answer(gallery, chunk, out):
    expected = put_videos(gallery, 1)
    gallery.put({"broken.mov": b"x" * 99, "mute.mp4": video(MUTE)})
    outcome = chunk()
    assert (outcome.code, table(out)) == (3, expected)
    assert "lacks the videos that failed: 'broken.mov', 'mute.mp4'" in outcome.err


def test_names_and_answers_stay_text_in_a_spreadsheet(gallery, chunk, out):
    gallery.put({"-abc.mp4": video(1), 'sub/a,"b".AVI': video(2)})
    outcome = chunk(None, None, "--prompt", 'Start with =1+1,\n"x" ')
    start = '\'=1+1,\n"x" '
    assert table(out) == [("./-abc.mp4", start + described(1)), ('sub/a,"b".AVI', start + described(2))]
    assert "2 captions" in outcome.out


def test_a_csv_that_was_there_is_kept(gallery, chunk, out):
    expected = put_videos(gallery, 1)
    out.mkdir()
    (out / "final_results_chunk_0.csv").write_text("theirs")
    chunk()
    assert (table(out), [path.read_text() for path in out.rglob("aside/*")]) == (expected, ["theirs"])


def test_another_division_of_one_save_dir_is_refused(gallery, chunk, out):
    put_videos(gallery, 1, 2)
    chunk(0, 2)
    for refused in (chunk(0, 3), gallery.caption("--save_dir", out)):
        assert (refused.code, "--num-chunks 2" in refused.errors[0]) == (2, True)
    assert chunk(2, 2).code == 2


def test_one_video_and_the_default_save_dir(gallery, tmp_path, monkeypatch):
    expected = put_videos(gallery, 1, 2)
    monkeypatch.chdir(tmp_path)
    assert gallery.caption("--video-dir", gallery.path / "02.mp4").code == 0
    assert table(tmp_path / "work_dirs" / "llava_video") == expected[1:]


def test_rewrite_takes_the_save_dir(gallery, chunk, out):
    expected = put_videos(gallery, 1, 2)
    assert [chunk(index, 3).code for index in range(3)] == [0] * 3
    assert gallery.rewrite("--data_path", out, "--caption_key", SEEN, "--no-checks").code == 0
    assert gallery.captions(FIELD, out) == {name: rewritten(text) for name, text in expected}
