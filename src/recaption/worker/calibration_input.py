"""What `recaption quantize --calib` reads: plain text, or the captions in shards."""

import codecs
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from recaption.errors import InputError
from recaption.rewrite.checks import Failure
from recaption.rewrite.recipe_file import load_recipe
from recaption.shards.errors import ShardError
from recaption.shards.json_document import detect_encoding
from recaption.shards.listing import find_shards

MAX_TEXT_BYTES = 4 << 20
_SHARDS_SAMPLED, _ROWS_SAMPLED = 8, 4096


def is_shards(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() == ".json"


def read_text(path: Path) -> str:
    """The start of a text file, however it was saved."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    try:  # An incremental decoder allows the last character to be cut.
        text = codecs.getincrementaldecoder(detect_encoding(data))().decode(data)
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    if "\0" in text:
        raise InputError(f"{path} is not text; --calib takes plain text, a JSON shard or a folder of them")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_questions(path: Path, caption_key: str) -> Iterator[str]:
    """The rewrite job's own prompts, for captions taken in turn from shards across the data set."""
    shards, fields = find_shards(path).shards, Counter[str]()
    recipe, by_shard = load_recipe(), []
    for shard in shards[:: -(-len(shards) // _SHARDS_SAMPLED)]:
        try:
            document = shard.read().document
        except ShardError as error:
            raise InputError(f"{shard.name}: {error}") from error
        rows = [document.fields(key) for key in itertools.islice(document.rows, _ROWS_SAMPLED)]
        fields.update(field for row in rows for field in row)
        by_shard.append(
            [
                str(row[caption_key])
                for row in rows
                if not isinstance(recipe.read(row.get(caption_key)), Failure)
            ]
        )
    if not any(by_shard):
        there = ", ".join(repr(field) for field, _ in fields.most_common(20)) or "none"
        raise InputError(f"no row has a caption in field {caption_key!r}; the fields are: {there}")
    captions = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_shard)))
    chats = (recipe.messages({recipe.fields[0].name: caption}) for caption in captions)
    return ("\n\n".join(each.content for each in (*chat[:-1][:1], chat[-1])) for chat in chats)
