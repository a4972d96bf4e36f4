import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recaption.shards.errors import BrokenShardError, ShardError
from recaption.shards.json_document import JsonDocument

quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)
texts = st.text('ab"\\/{},: \n\u2028é🐕', max_size=5)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
shards = st.dictionaries(
    texts, st.dictionaries(texts, values, min_size=1, max_size=3), min_size=1, max_size=3
)
styles = st.sampled_from([{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t"}, {"indent": 0}])
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])


@quick
@given(shards, styles, encodings, st.sampled_from(["\n", "\r\n"]), texts)
def test_a_new_field_is_written_as_the_files_own_writer_would(rows, style, encoding, newline, caption):
    def save():
        return (json.dumps(rows, **style) + "\n").replace("\n", newline).encode(encoding)

    document = JsonDocument(save())
    assert document.encode() == save()
    for key in rows:
        rows[key]["new"] = caption
        document.put(key, "new", caption)
    assert document.encode() == save()


@quick
@given(shards, styles, st.booleans(), st.none() | texts, st.data())
def test_an_edit_changes_one_value_and_its_cell_brings_it_back(rows, style, ensure_ascii, new, data):
    original = json.dumps(rows, ensure_ascii=ensure_ascii, **style).encode()
    document = JsonDocument(original)
    key = data.draw(st.sampled_from(list(rows)))
    field = data.draw(st.sampled_from([*rows[key], "new"]))
    cell = document.cell(key, field)
    document.put(key, field, new)
    if new is None:
        rows[key].pop(field, None)
    else:
        rows[key][field] = new
    assert json.dumps(json.loads(document.encode())) == json.dumps(rows)
    document.put(key, field, cell)
    assert json.dumps(json.loads(document.encode())) == json.dumps(json.loads(original))
    assert document.encode() == original or not rows[key]  # An emptied row forgets its spacing.


@settings(quick, max_examples=300)
@given(shards, st.data())
def test_a_damaged_file_is_accepted_only_if_the_json_module_accepts_it(rows, data):
    whole = json.dumps(rows).encode()
    start = data.draw(st.integers(0, len(whole)))
    end = data.draw(st.sampled_from([start, start + 1, len(whole)]))
    damaged = (
        whole[:start]
        + data.draw(st.sampled_from([b"", *(bytes([c]) for c in b'{}[],:" 1\xff')]))
        + whole[end:]
    )
    try:
        expected = json.loads(damaged)
    except ValueError:
        with pytest.raises(ShardError):
            JsonDocument(damaged)
        return
    try:
        assert list(JsonDocument(damaged).rows) == list(expected)
    except ShardError as error:
        assert "duplicate" in str(error) or not isinstance(expected, dict)  # noqa: PT017


def test_every_torn_copy_is_broken():
    whole = '{"a": {"b": "é", "c": [1]}, "d": {}}'.encode()
    for length in range(len(whole)):
        with pytest.raises(BrokenShardError):
            JsonDocument(whole[:length])


def test_awkward_values_survive():
    numbers = f"12345678901234567890123, 1.10, 1e400, -0, NaN, -Infinity, {'9' * 5000}"
    row = f'"n": [{numbers}], "s": "\\ud83d \\/"'
    document = JsonDocument(f'{{"7": {{{row}}}, "007": {{{row}}}}}'.encode())
    document.put("007", "new", "🐕")
    assert document.encode().decode() == f'{{"7": {{{row}}}, "007": {{{row}, "new": "\\ud83d\\udc15"}}}}'


def test_a_file_that_does_not_escape_gets_unescaped_text():
    document = JsonDocument('{"k": {"a": "é"}}'.encode())
    document.put("k", "b", "🐕")
    assert document.encode().decode() == '{"k": {"a": "é", "b": "🐕"}}'


def test_a_row_that_is_no_object_has_no_fields_and_stays():
    document = JsonDocument(b'{"a": "text", "b": null, "c": [1]}')
    for key in "abc":
        assert document.fields(key) == {}
        document.put(key, "new", "caption")
    assert document.encode() == b'{"a": "text", "b": null, "c": [1]}'


@pytest.mark.parametrize(
    ("data", "message", "broken"),
    [
        (b'{"a": {}, "\\u0061": {}}', "duplicate key 'a'", False),
        (b'{"k": {"f": 1, "f": 2}}', "duplicate key 'f' in row 'k'", False),
        (b'{"k": {"f": [{"g": 1, "g": 1}]}}', "duplicate key 'g' in row 'k'", False),
        (b'[{"f": "x"}]', "not a JSON object of rows", False),
        (b'{"k": ' + b"[" * 100_000, "nested too deeply", False),
        (b"", "empty", True),
        (b'{"k": {"f": "caf\xe9"}}', "not valid UTF-8 at byte 16", True),
        (b'{"k": {}}\n{"l": {}}', "Extra data at line 2, column 1", True),
        (b'{"k": {},}', "line 1, column 10", True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(data, message, broken):
    with pytest.raises(ShardError, match=message) as caught:
        JsonDocument(data)
    assert isinstance(caught.value, BrokenShardError) == broken


def test_the_stated_depth_is_read():
    assert list(JsonDocument(b'{"k": {"f": ' + b"[" * 500 + b"]" * 500 + b"}}").rows) == ["k"]
