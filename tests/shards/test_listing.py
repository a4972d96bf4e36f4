import json

import pytest

from recaption.errors import InputError
from recaption.shards import inventory, listing


def find_shards(data_path, info_path=None, **flags):
    return listing.find_shards(listing.Location(data_path, info_path, **flags))


def touch(folder, *names):
    for name in names:
        (folder / name).write_text("{}")


def names(data):
    return [shard.name for shard in data.shards]


def info(folder, shardlist, encoding="utf-8"):
    (folder / "index.json").write_text(json.dumps({"wids_version": 1, "shardlist": shardlist}), encoding)
    return folder / "index.json"


def test_shards_are_sorted_as_qserve_sorts_them(tmp_path):
    touch(tmp_path, "9.json", "10.json", "B.json", "a.json", "a.json.backup", "a.tar", "z_stats.json")
    data = find_shards(tmp_path)
    assert (names(data), data.numbering_note()) == (["10.json", "9.json", "B.json", "a.json"], None)


@pytest.mark.parametrize("other", ["_info.json", "metadata_info.json", "0_stats.json", "._s.json"])
def test_an_index_file_is_no_shard_and_the_shift_is_told(tmp_path, other):
    touch(tmp_path, other, "s.json")
    data = find_shards(tmp_path)
    assert names(data) == ["s.json"]
    assert f"0 is s.json, not {other}" in data.numbering_note()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_wids_file_is_known_by_its_content(tmp_path, encoding):
    path = info(tmp_path, [{"url": "s.tar", "nsamples": 1}], encoding)
    (tmp_path / "s.json").write_text(json.dumps({"shardlist": {"caption": '"wids_version": 1'}}))
    (tmp_path / "folder.json").mkdir()
    assert names(find_shards(tmp_path)) == names(find_shards(tmp_path, path)) == ["s.json"]


def test_a_shard_that_only_looks_like_an_index_is_a_shard(tmp_path):
    touch(tmp_path, "video_info.json", "video_info.tar")
    (tmp_path / "s.json").write_text(json.dumps({"0": {"caption": "A dog", "wids_version": 1}}))
    assert names(find_shards(tmp_path)) == ["s.json", "video_info.json"]


def test_an_info_file_gives_the_order_and_is_matched_by_name(tmp_path):
    touch(tmp_path, "a.json", "b.json", "unlisted.json")
    listed = [
        {"url": url, "nsamples": n, "md5sum": ""} for n, url in enumerate(["/x/b.tar", "new.tar", "a.tar"])
    ]
    data = find_shards(tmp_path, info(tmp_path, listed))
    assert [(s.name, s.expected_rows) for s in data.shards] == [("b.json", 0), ("new.json", 1), ("a.json", 2)]
    assert find_shards(tmp_path / "a.json", tmp_path / "index.json").shards[0].expected_rows == 2
    with pytest.raises(InputError, match="does not list unlisted"):
        find_shards(tmp_path / "unlisted.json", tmp_path / "index.json")


@pytest.mark.parametrize(
    ("shardlist", "message"),
    [
        (None, "not a wids index"),
        ([], "not a wids index"),
        (["a.tar"], "entry 0 needs"),
        ([{"url": "a.tar"}], "entry 0 needs"),
        ([{"url": "a.tar", "nsamples": 4.5}], "entry 0 needs"),
        ([{"url": "..", "nsamples": 1}], "entry 0 needs"),
        ([{"url": "x/a.tar", "nsamples": 1}, {"url": "y/a.tar", "nsamples": 1}], "a.json 2 times"),
    ],
)
def test_a_bad_info_file_is_named(tmp_path, shardlist, message):
    with pytest.raises(InputError, match=message):
        find_shards(tmp_path, info(tmp_path, shardlist))


@pytest.mark.parametrize("count", [4, 4.0, "4"])
def test_a_sample_count_may_be_spelled_as_data_frames_do(tmp_path, count):
    assert (
        find_shards(tmp_path, info(tmp_path, [{"url": "a.tar", "nsamples": count}])).shards[0].expected_rows
        == 4
    )


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("b.csv a.JSON c.parquet d.tar 1.txt", "a.JSON"),
        ("b.PARQUET a.pq _SUCCESS _common.parquet .a.pq.crc README.txt dataset_info.json", "a.pq b.PARQUET"),
        ("a.jsonl.gz b.NDJSON _metadata.json", "a.jsonl.gz b.NDJSON"),
        ("b.tgz a.Tar a_stats.json", "a.json b.json"),
        ("1.TXT 1.jpg", ".txt"),
    ],
)
def test_a_folder_is_read_as_json_or_in_its_only_format(tmp_path, files, expected):
    touch(tmp_path, *files.split())
    assert names(find_shards(tmp_path)) == expected.split()


def test_several_formats_are_listed_and_one_can_be_chosen(tmp_path):
    touch(tmp_path, "0.tar", "0.parquet", "0_stats.json")
    with pytest.raises(InputError, match=r"parquet \(0.parquet\), tar \(0.tar\)"):
        find_shards(tmp_path)
    assert find_shards(tmp_path, format="tar").shards[0].tar == tmp_path / "0.tar"
    touch(tmp_path, "0.tar.gz")
    with pytest.raises(InputError, match="would share one JSON"):
        find_shards(tmp_path, format="tar")


def test_no_shards_is_an_error(tmp_path):
    with pytest.raises(InputError, match="holds no shards"):
        find_shards(tmp_path)
    with pytest.raises(InputError, match="No such file"):
        find_shards(tmp_path / "typo")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_shard_list_gives_the_shards_and_their_order(tmp_path, encoding):
    touch(tmp_path, "a é.json", "b.json", "added later.json")
    (tmp_path / "_list").write_bytes("/old/place/b.tar\r\n\r\ngone.json \r\na é.json".encode(encoding))
    index = info(tmp_path, [{"url": "b.tar", "nsamples": 3}])
    data = find_shards(tmp_path, index, shard_list=tmp_path / "_list")
    found = [(shard.name, shard.expected_rows) for shard in data.shards]
    assert found == [("b.json", 3), ("gone.json", None), ("a é.json", None)]


@pytest.mark.parametrize(
    ("text", "message"), [("\n", "not a list"), ("a.json\n..", "not a list"), ("a.tar\na.json", "2 times")]
)
def test_a_bad_shard_list_is_named(tmp_path, text, message):
    (tmp_path / "_list").write_text(text)
    with pytest.raises(InputError, match=message):
        find_shards(tmp_path, shard_list=tmp_path / "_list")


def test_a_wids_index_is_not_taken_as_the_only_shard(tmp_path):
    with pytest.raises(InputError, match="give it as --info_path"):
        find_shards(info(tmp_path, [{"url": "s.tar", "nsamples": 1}]))


def test_listing_opens_only_files_that_nothing_vouches_for_and_those_once(tmp_path, monkeypatch):
    touch(tmp_path, "new.json", "begun.json", "beside.json", "beside.tar")
    (tmp_path / ".recaption/shards/begun.json").mkdir(parents=True)
    (tmp_path / "_list").write_text("new.json")
    opened = []
    monkeypatch.setattr(inventory, "is_wids_index", lambda path: opened.append(path.name))
    assert (len(find_shards(tmp_path).shards), opened) == (3, ["new.json"])
    find_shards(tmp_path, shard_list=tmp_path / "_list")
    index = info(tmp_path, [{"url": "new.tar", "nsamples": 1}])
    find_shards(tmp_path, index)
    assert opened == ["new.json", "index.json"]
