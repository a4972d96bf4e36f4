"""From what the user asked for to what a worker will do, with every check that needs no model."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from recaption.conv_templates import get_model_name_from_path
from recaption.engine.args import EngineArgs
from recaption.engine.identity import identify_model
from recaption.errors import InputError
from recaption.rewrite import Recipe, Rewriter
from recaption.rewrite.recipe_file import choose_recipe, parse_recipe
from recaption.rewrite.rewriter import DEFAULT_MAX_ATTEMPTS
from recaption.shards import disk
from recaption.shards.disk import Stamp
from recaption.shards.errors import ShardError
from recaption.shards.history import History
from recaption.shards.records import Goal
from recaption.shards.settings import Settings
from recaption.shards.shard import Shard, former_names

DEFAULT_CAPTION_KEY = "VILA1.5-13b-qserve-w8a8"
_FIELDS_LISTED = 20


@dataclass(frozen=True)
class Options:
    engine: EngineArgs
    caption_key: str = DEFAULT_CAPTION_KEY
    output_key: str | None = None
    recipe: str | None = None
    prompt: str | None = None
    recipe_options: Mapping[str, Any] = field(default_factory=dict)
    max_attempts: int = DEFAULT_MAX_ATTEMPTS
    overwrite: bool = False
    retry_failed: bool = False
    keep_backup: bool = False


@dataclass(frozen=True)
class Plan:
    options: Options
    shards: Sequence[Shard]
    history: History
    settings: Settings
    goal: Goal
    rewriter: Rewriter  # Its model is not loaded yet.


def make_plan(shards: Sequence[Shard], options: Options) -> Plan:
    """Raise InputError if the options cannot work on these shards of one folder. Writes nothing."""
    history = History(shards[0].path.parent, _output_field(options))
    recipe, settings = _settings(options, history.settings)
    goal = Goal(history.field, options.caption_key, settings.id, options.overwrite)
    rewriter = Rewriter(options.engine, recipe=recipe, max_attempts=options.max_attempts)
    _require_source_field(shards, goal)
    if goal.in_place:
        _refuse_renamed(shards, goal.field)
    return Plan(options, shards, history, settings, goal, rewriter)


def _output_field(options: Options) -> str:
    if options.output_key is not None:
        return options.output_key
    name = get_model_name_from_path(options.engine.model)
    if name in ("", ".", "..", "~"):
        name = get_model_name_from_path(os.path.abspath(Path(options.engine.model).expanduser()))  # noqa: PTH100
    if name == options.caption_key:
        raise InputError(
            f"the model's name is that of the source field: to replace it, give --output_key {name}"
        )
    return name


def _settings(options: Options, stored: Settings | None) -> tuple[Recipe, Settings]:
    model = identify_model(options.engine)

    def of(plain: Recipe) -> tuple[Recipe, Settings]:
        recipe = plain.with_options(**options.recipe_options)
        sources = {recipe.fields[0].name: options.caption_key}
        about = recipe.name, recipe.built_in, recipe.text, recipe.answer != "text"
        return recipe, Settings(
            model.fingerprint, model.precision, sources, recipe.digest, recipe.options, *about
        )

    recipe = choose_recipe(options.recipe, options.prompt)
    if stored and stored.built_in and recipe.built_in and stored.recipe == recipe.name:
        as_stored = of(replace(parse_recipe(stored.text, stored.recipe), built_in=True))
        if as_stored[1] == stored or not options.overwrite:
            return as_stored
    return of(recipe)


def _refuse_renamed(shards: Sequence[Shard], field: str) -> None:
    """Parted from its stored state, a shard that was rewritten in place would be rewritten again."""
    if not (former := former_names(shards[0].path.parent, field)):
        return
    for shard in shards:
        with suppress(ShardError):  # The worker will name it.
            if (name := former.get(Stamp.of(shard.path))) and not disk.exists(shard.files(field).manifest):
                raise InputError(
                    f"{shard.name} seems to be {name} renamed, which is already rewritten: "
                    f"rename {shard.state.with_name(name)} to {shard.name} too"
                )


def _require_source_field(shards: Sequence[Shard], goal: Goal) -> None:
    """Look for the source field until one row has it. Usually the first does."""
    found: Counter[str] = Counter()
    rows = 0
    for shard in shards:
        with suppress(ShardError):  # The worker will name it.
            if (tally := shard.stored_tally(goal)) and tally.done:
                return
            document = shard.read(or_backup=True).document
            for key in document.rows:
                if goal.source_field in document.fields(key):
                    return
                found.update(document.fields(key).keys())
            rows += len(document.rows)
    if rows:
        names = ", ".join(repr(name) for name, _ in found.most_common(_FIELDS_LISTED))
        advice = f"give --caption_key one of {names}" if found else 'a row should be {"field": "caption"}'
        raise InputError(f"no row has the field {goal.source_field!r}: {advice}")
