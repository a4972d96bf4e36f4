import json
import random

import pytest
import sentencepiece
from tokenizers import AddedToken

from recaption.models.tokenizer import TextCodec, load_tokenizer

TEXT = "a red dog runs past the old boats under grey skies"


@pytest.fixture
def tokenizer(tmp_path):
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT] * 20),
            model_writer=file,
            model_type="bpe",
            vocab_size=310,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return load_tokenizer(tmp_path)


def test_a_sentencepiece_tokenizer_loads_and_keeps_control_tokens_in_text_plain(tokenizer, tmp_path):
    codec = TextCodec(tokenizer)
    original = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    for text in (TEXT, "a red </s> dog"):
        assert codec.encode_shielded(codec.shield(text), True) == original.encode(text, add_bos=True)


def test_remembering_the_opening_of_prompts_changes_no_token(tokenizer):
    greedy = [
        AddedToken("<l>", lstrip=True, normalized=False),
        AddedToken("<r>", rstrip=True, normalized=False),
    ]
    tokenizer.add_tokens([*greedy, AddedToken("<n>", normalized=True)])
    codec, chance, pieces = TextCodec(tokenizer), random.Random(0), []
    for _ in range(500):
        pieces = pieces[: chance.randint(0, 12)]
        pieces += chance.choices(["<s>", "</s>", "<l>", "<r>", "<n>", " ", "\n", "red", " dog"], k=4)
        prompt = "".join(pieces)
        assert codec.encode_shielded(prompt, False) == tokenizer.encode(prompt, add_special_tokens=False)
