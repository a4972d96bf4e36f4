import json

import sentencepiece

from recaption.models.tokenizer import TextCodec, load_tokenizer

TEXT = "a red dog runs past the old boats under grey skies"


def test_a_sentencepiece_tokenizer_loads_and_keeps_control_tokens_in_text_plain(tmp_path):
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
    codec = TextCodec(load_tokenizer(tmp_path))
    original = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    for text in (TEXT, "a red </s> dog"):
        assert codec.encode_shielded(codec.shield(text), True) == original.encode(text, add_bos=True)
