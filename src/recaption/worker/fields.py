"""Which fields a job reads and writes, and where its rows are: from flags, recipe and first rows."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from recaption.conv_templates import get_model_name_from_path
from recaption.errors import InputError
from recaption.rewrite import Recipe
from recaption.shards.errors import ShardError
from recaption.shards.formats.base import ABSENT, Row, View
from recaption.shards.history import History
from recaption.shards.layout import Layout, as_id, choose_witnesses
from recaption.shards.listing import DataSet, Location, find_shards
from recaption.shards.reading import or_backup, raw_rows, stored_tally
from recaption.shards.records import Goal
from recaption.shards.shard import Shard
from recaption.worker.options import DEFAULT_CAPTION_KEY, Options

logger = logging.getLogger("recaption")

_SHARDS_SAMPLED, _ROWS_SAMPLED = 3, 64
_FIELDS_LISTED = 20
_MEMBERS = {"tar": ("txt", "json.caption"), "txt": ("txt",)}
_IGNORES_CASE = ("csv", "tsv", "txt")


@dataclass(frozen=True)
class Fields:
    data: DataSet
    history: History  # Of the output field.
    recipe: Recipe
    sources: dict[str, str]


def choose_fields(location: Location, options: Options, recipe: Recipe) -> Fields:
    """Looks at the first shards of the whole data set, so that every worker chooses alike."""
    history = History(location.folder, options.output_key or recipe.output_field or _model_name(options))
    field, given = history.field, given_sources(recipe, options.caption_key, options.fields)
    stored = history.settings.sources if history.settings else {}
    given = {each.name: stored[each.name] for each in recipe.fields if each.name in stored} | given
    data = find_shards(location, field, writing=True)
    if not data.is_settled:
        data = _with_records(data, recipe)
    sources = given
    if not data.is_settled or len(given) < len(recipe.fields):
        sources, are_there = choose_sources(data, recipe, given, avoid=field)
        if not (are_there or location.format or data.is_settled) and _has_tars(data):
            with_tars = find_shards(replace(location, format="tar"), field, writing=True)
            in_tars, are_there = choose_sources(with_tars, recipe, given, avoid=field)
            data, sources = (with_tars, in_tars) if are_there else (data, sources)
    if data.layout.format in _IGNORES_CASE:
        sources = {
            name: field if _is_one_field(data, path, field) else path for name, path in sources.items()
        }
    sources = {each.name: sources[each.name] for each in recipe.fields}
    if not data.is_settled:
        data = data.with_layout(_with_identity(data, recipe, field, sources))
    _refuse_output(data.layout, field, sources, is_given=options.output_key is not None)
    return Fields(data, history, recipe, sources)


def given_sources(
    recipe: Recipe, caption_key: str | None, pairs: Sequence[tuple[str, str]]
) -> dict[str, str]:
    names = [each.name for each in recipe.fields]
    if caption_key and len(names) > 1:
        raise InputError(f"recipe {recipe.name} reads {', '.join(names)}: map them with --field NAME=PATH")
    given = {names[0]: caption_key} if caption_key else {}
    for name, path in pairs:
        if name not in names:
            raise InputError(f"--field {name}: recipe {recipe.name} has only {', '.join(names)}")
        if given.setdefault(name, path) != path:
            raise InputError(f"field {name} is mapped twice, to {given[name]!r} and to {path!r}")
    return given


def choose_sources(
    data: DataSet, recipe: Recipe, given: Mapping[str, str], avoid: str | None = None
) -> tuple[dict[str, str], bool]:
    """Each field's path, and whether the first rows have them all."""
    choices = {}
    for each in recipe.fields:
        default = each.path or (DEFAULT_CAPTION_KEY if each.name == "caption" else each.name)
        obvious = (each.name, *(_MEMBERS.get(data.layout.format, ()) if len(recipe.fields) == 1 else ()))
        others = (path for path in obvious if path != avoid)
        choices[each.name] = [given[each.name]] if each.name in given else [default, *others]
    asked = tuple(dict.fromkeys(path for paths in choices.values() for path in paths))
    rows = _sample(data, View(data.layout.records, asked))
    there = {path for path in asked if any(row.get(path) is not ABSENT for row in rows)}
    sources = {
        name: next((path for path in paths if path in there), paths[0]) for name, paths in choices.items()
    }
    for name, (default, *_) in choices.items():
        if sources[name] != default:
            logger.info("the data has no field %r, so taking %r as the %s", default, sources[name], name)
    return sources, all(sources[each.name] in there for each in recipe.fields if not each.optional)


def require_sources(shards: Sequence[Shard], goal: Goal, recipe: Recipe, other_formats: str) -> None:
    """Look for each source field until one row has it. Usually the first does."""
    wanted = {each.name: goal.sources[each.name] for each in recipe.fields if not each.optional}
    found, faults = Counter[str](), list[str]()

    def search(shard: Shard, from_backup: bool) -> None:
        with closing(raw_rows(shard, shard.view(goal), from_backup=from_backup)) as rows:
            for row in rows:
                for name in [name for name, path in wanted.items() if row.get(path) is not ABSENT]:
                    del wanted[name]
                if not wanted:
                    return
                faults[:] = faults or [row.fault or ""]
                if len(found) < 50 * _FIELDS_LISTED:
                    found.update(list(row.field_names()))

    for shard in (place for each in shards for place in (each, each.origin) if place):
        with suppress(ShardError):  # The worker will name it.
            if (tally := stored_tally(shard, goal)) and tally.done:
                return
            or_backup(shard, partial(search, shard))
        if not wanted:
            return
    if faults:
        name, path = next(iter(wanted.items()))
        flag = "--caption_key" if len(recipe.fields) == 1 else f"--field {name}=PATH with"
        names = ", ".join(repr(name) for name, _ in found.most_common(_FIELDS_LISTED))
        advice = (
            f"give {flag} one of {names}" if found else faults[0] or 'a row should be {"field": "caption"}'
        )
        if shards[0].layout.format in ("json", "jsonl") and (nested := _nested_array(shards)):
            advice += f"; for the rows inside, give --records {nested}"
        if other_formats:
            advice += f"; or give --format, since the folder also has {other_formats}"
        raise InputError(f"no row has the field {path!r}: {advice}")


def _model_name(options: Options) -> str:
    name = get_model_name_from_path(options.engine.model)
    if name in ("", ".", "..", "~"):
        name = get_model_name_from_path(os.path.abspath(Path(options.engine.model).expanduser()))  # noqa: PTH100
    return name


def _sample(data: DataSet, view: View) -> list[Row]:
    rows: list[Row] = []
    for shard in data.shards[:_SHARDS_SAMPLED]:
        with suppress(ShardError):  # The worker will name it.
            rows += or_backup(shard, partial(_first_rows, shard, view))[0]
    return rows


def _first_rows(shard: Shard, view: View, from_backup: bool) -> list[Row]:
    with closing(raw_rows(shard, view, from_backup=from_backup)) as rows:
        return list(islice(rows, _ROWS_SAMPLED))


def _has_tars(data: DataSet) -> bool:
    return data.layout.format == "json" and any(shard.tar for shard in data.shards)


def _nested_array(shards: Sequence[Shard]) -> str | None:
    rows = _sample(DataSet(shards[0].path.parent, list(shards)), View(shards[0].layout.records))
    values = ((name, row.get(name)) for row in rows for name in row.field_names())
    return next(
        (name for name, value in values if type(value) is list and value and type(value[0]) is dict), None
    )


def _with_records(data: DataSet, recipe: Recipe) -> DataSet:
    """Take the recipe's `records`, if the data is nested so."""
    layout = data.layout
    if layout.records or not recipe.records or layout.format not in ("json", "jsonl"):
        return data
    first = recipe.records.partition(".")[0]
    rows = _sample(data, View())
    is_nested = not rows or any(
        row.name in (first, recipe.records)
        or row.get(first) is not ABSENT
        or row.get(recipe.records) is not ABSENT
        for row in rows
    )
    nested = data.with_layout(replace(layout, records=recipe.records))
    return nested if is_nested and _sample(nested, View(recipe.records)) else data


def _with_identity(data: DataSet, recipe: Recipe, field: str, sources: Mapping[str, str]) -> Layout:
    """Add what tells rows apart where the format does not: the recipe's ids, or else witnesses."""
    layout, paths = data.layout, tuple(sources.values())
    if layout.format in _MEMBERS:
        return replace(layout, id_keys=())
    id_keys = layout.id_keys or recipe.id_keys
    rows = [row for row in _sample(data, View(layout.records, (*paths, *id_keys))) if not row.fault]
    if rows and rows[0].name is not None:
        return replace(layout, id_keys=())
    lacking = next((key for key in id_keys if not any(as_id(row.get(key)) for row in rows)), None)
    if layout.id_keys and rows and lacking:
        names = ", ".join(map(repr, islice(rows[0].field_names(), _FIELDS_LISTED)))
        raise InputError(f"the first rows have no --id_key {lacking!r}; their fields are {names}")
    if layout.id_keys or (id_keys and not lacking):
        return replace(layout, id_keys=id_keys)
    taken = {field, *paths, *(each.field for each in History.of_all_fields(data.folder))}
    if layout.format == "parquet":  # Its rows gave only the columns that were asked for.
        rows = _sample(replace(data, shards=data.shards[:1]), View())
    witnesses = choose_witnesses(rows[0], taken) if rows else ()
    return replace(layout, witnesses=witnesses, anchors=tuple(path for path in paths if path != field))


def _is_one_field(data: DataSet, path: str, field: str) -> bool:
    """Whether two spellings name one column or ending, so that this is a rewrite in place."""
    if path == field or path.strip().casefold() != field.strip().casefold():
        return False
    rows = _sample(data, View(fields=(path, field)))
    return not any({path, field} <= set(row.field_names()) for row in rows)


def _refuse_output(layout: Layout, field: str, sources: Mapping[str, str], is_given: bool) -> None:
    if field in sources.values() and not is_given:
        raise InputError(
            f"the default output field is also a source: to replace it, give --output_key {field}"
        )
    if field.casefold() in {key.casefold() for key in layout.id_keys}:
        raise InputError(f"{field!r} cannot be both the --id_key and the --output_key")
    if holder := next(
        (path for path in (*sources.values(), *layout.id_keys) if path.startswith(f"{field}.")), None
    ):
        raise InputError(f"--output_key {field} would replace what holds {holder!r}")
    if layout.format == "txt" and (set(field) & set("/\0") or field.startswith(".")):
        raise InputError(f"--output_key {field!r} cannot be a file's ending: give one such as short.txt")
