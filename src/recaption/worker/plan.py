"""From what the user asked for to what a worker will do, with every check that needs no model."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from recaption.conv_templates import get_model_name_from_path
from recaption.engine.args import EngineArgs
from recaption.engine.identity import identify_model
from recaption.errors import InputError
from recaption.rewrite import Rewriter, recipe
from recaption.shards import disk
from recaption.shards.disk import Stamp
from recaption.shards.errors import ShardError
from recaption.shards.history import History, Settings
from recaption.shards.records import Goal
from recaption.shards.shard import Shard, former_names

DEFAULT_CAPTION_KEY = "VILA1.5-13b-qserve-w8a8"
_FIELDS_LISTED = 20


@dataclass(frozen=True)
class Options:
    engine: EngineArgs
    caption_key: str = DEFAULT_CAPTION_KEY
    output_key: str | None = None
    prompt: str | None = None
    max_new_tokens: int = recipe.DEFAULT_MAX_NEW_TOKENS
    temperature: float = 0.0
    checks: bool = True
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
    settings = _settings(options, history.settings)
    goal = Goal(history.field, options.caption_key, settings.id, options.overwrite)
    rewriter = Rewriter(
        options.engine,
        prompt=settings.prompt,
        max_new_tokens=options.max_new_tokens,
        temperature=options.temperature,
        seed=options.engine.seed,
        checks=options.checks,
    )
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


def _settings(options: Options, stored: Settings | None) -> Settings:
    model = identify_model(options.engine)
    settings = Settings(
        model=model.fingerprint,
        precision=model.precision,
        source_field=options.caption_key,
        recipe=recipe.DEFAULT_RECIPE if options.prompt is None else None,
        prompt=recipe.DEFAULT_PROMPT if options.prompt is None else options.prompt,
        max_new_tokens=options.max_new_tokens,
        temperature=options.temperature,
        seed=options.engine.seed if options.temperature else None,
        checks=options.checks,
    )
    if stored and settings.recipe and settings.recipe == stored.recipe:
        # An upgrade may have reworded the recipe. Only a run that starts afresh takes the new wording.
        as_stored = replace(settings, prompt=stored.prompt)
        if as_stored == stored or not options.overwrite:
            return as_stored
    return settings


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
