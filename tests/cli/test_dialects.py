"""Files as people save them, through the real commands."""

import csv
import gzip
import io
import json

import pytest

from tests.fakes import FIELD, rewritten

CAPTIONS = ['A "naïve" café, at dusk', "A dog with a 5 € ball"]
ROWS = [{"id": f"r{index}", "caption": caption} for index, caption in enumerate(CAPTIONS)]
SPARK = {"doublequote": False, "escapechar": "\\"}


def as_spark_csv():
    text = io.StringIO()
    writer = csv.DictWriter(text, ROWS[0], quoting=csv.QUOTE_ALL, **SPARK)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


FILES = {
    "a.json": (json.dumps(ROWS, ensure_ascii=False, indent=1), json.loads),
    "a.jsonl": (
        "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in ROWS),
        lambda text: map(json.loads, text.splitlines()),
    ),
    "a.csv": (as_spark_csv(), lambda text: csv.DictReader(io.StringIO(text), **SPARK)),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("field", [FIELD, "caption"])
@pytest.mark.parametrize(("encoding", "zipped"), [("cp1252", False), ("cp1252", True), ("utf-16", False)])
def test_it_is_rewritten_in_its_own_dialect_and_restored(folder, name, field, encoding, zipped):
    (text, parse), path = FILES[name], folder.path / name
    path.write_bytes((gzip.compress if zipped else bytes)(text.encode(encoding)))

    def stored():
        return (gzip.decompress if zipped else bytes)(path.read_bytes()).decode(encoding)

    assert folder.rewrite("--caption_key", "caption", "--output_key", field).code == 0
    assert list(parse(stored())) == [row | {field: rewritten(row["caption"])} for row in ROWS]
    assert folder.counts() == (2, 0, 0)
    assert (folder.restore("--output_key", field).code, stored()) == (0, text)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-20] + b"\xe9", lambda data: data.replace(b"dog", b"\xff")]
)
def test_a_damaged_utf8_shard_is_restored_from_its_backup(folder, damage):
    path = folder.path / "a.json"
    path.write_bytes(FILES["a.json"][0].encode())
    folder.rewrite()
    whole = path.read_bytes()
    path.with_name("a.json.backup").write_bytes(whole)
    path.write_bytes(damage(whole))
    again = folder.rewrite()
    assert (again.errors, again.code, path.read_bytes()) == ([], 0, whole)
