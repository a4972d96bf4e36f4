"""How far a precision's predictions are from those of transformers in float32.

Scores the first six 512-token windows of a text, through the engine's public API:

    python benchmarks/accuracy.py wiki.test.raw --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import dataclasses
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from recaption import EngineArgs, LLMEngine, SamplingParams

WINDOWS, WINDOW_TOKENS = 6, 512


@dataclasses.dataclass
class Accuracy:
    mean_kl: float
    same_top_token: float
    perplexity_ratio: float


def record_logits(tokens):
    """Sampling that makes the engine generate exactly `tokens`, and the list that collects its logits."""
    rows = []

    def force(generated, logits):
        rows.append(logits)
        forced = torch.full_like(logits, -torch.inf)
        forced[tokens[len(rows) % len(tokens)]] = 0
        return forced

    return rows, SamplingParams(
        temperature=0, max_tokens=len(tokens), ignore_eos=True, logits_processors=[force]
    )


def measure(engine, reference, text):
    tokens = engine.tokenizer.encode(text[: 20 * WINDOWS * WINDOW_TOKENS], verbose=False)
    windows = torch.tensor(tokens[: WINDOWS * WINDOW_TOKENS]).view(WINDOWS, WINDOW_TOKENS)
    recorded = []
    for index, window in enumerate(windows.tolist()):
        rows, params = record_logits(window)
        engine.add_request(str(index), None, params, window[:1])
        recorded.append(rows)
    while engine.has_unfinished_requests():
        engine.step()

    kl, same, extra_loss = [], [], []
    for window, rows in zip(windows, recorded, strict=True):
        with torch.no_grad():
            theirs = reference(window[None]).logits[0].log_softmax(-1)
        ours = torch.stack(rows).log_softmax(-1)
        kl.append((theirs.exp() * (theirs - ours)).sum(-1))
        same.append((theirs.argmax(-1) == ours.argmax(-1)).float())
        extra_loss.append((theirs - ours)[:-1].gather(1, window[1:, None]))
    return Accuracy(
        torch.cat(kl).mean().item(), torch.cat(same).mean().item(), torch.cat(extra_loss).mean().exp().item()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    args = EngineArgs.add_cli_args(parser).parse_args()
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(args))
    reference = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    result = measure(engine, reference, args.text.read_text(encoding="utf-8"))
    print(engine.describe())
    print(
        f"mean KL {result.mean_kl:.4f}, same top token {result.same_top_token:.1%}, "
        f"perplexity ratio {result.perplexity_ratio:.3f}"
    )


if __name__ == "__main__":
    main()
