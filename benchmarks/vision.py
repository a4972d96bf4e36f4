"""Pictures a second beside transformers' batched `generate`, and what int8 costs a vision model.

python benchmarks/vision.py speed FOLDER       # of pictures
python benchmarks/vision.py accuracy FOLDER

Both see each picture as one tile of a SmolVLM.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from recaption import EngineArgs, LLMEngine, SamplingParams
from recaption.bench.machine import describe_machine
from recaption.conv_templates.prompts import ChatPrompts
from recaption.media.pictures import decode_picture

QUESTION = "Describe this image in detail."
ONE_TILE = {"do_image_splitting": False, "do_resize": False}


def read_pictures(folder: Path, count: int, first: int = 0) -> list[Image.Image]:
    """Each is cropped differently, so that no cache knows it."""
    originals = [decode_picture(path.read_bytes()) for path in sorted(folder.iterdir())]
    pictures = []
    for number in range(first, first + count):
        turn, index = divmod(number, len(originals))
        pictures.append(originals[index].crop((3 * turn, 2 * turn, *originals[index].size)))
    return pictures


def timed(function: Callable[..., Any], seconds: Counter[str], name: str) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **options)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds[name] += time.perf_counter() - start
        return result

    return call


class Ours:
    def __init__(self, model: str, **options: Any) -> None:
        self.engine = LLMEngine(EngineArgs(model, ifb_mode=True, omit_prompt=True, tiling="off", **options))
        self.prompts, self.seconds = ChatPrompts(model, self.engine.tokenizer), Counter[str]()
        self._prepare = timed(self.engine.prepare_media, self.seconds, "resize")
        self.engine.sight.embed = timed(self.engine.sight.embed, self.seconds, "tower")

    def run(self, pictures: list[Image.Image], params: SamplingParams) -> list[Any]:
        for key, picture in enumerate(pictures):
            media = self._prepare(picture)
            tokens = self.prompts.tokens([("user", [media, QUESTION])])
            self.engine.add_request(key, None, params, tokens, pil_image=media)
        finished = []
        while outputs := self.engine.step():
            finished += [output for output in outputs if output["finished"]]
        return sorted(finished, key=lambda output: output["key"])

    def caption(self, pictures: list[Image.Image], tokens: int) -> None:
        self.run(pictures, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))


class Theirs:
    def __init__(self, model: str, dtype: str = "float32", batch: int = 1) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).to(device)
        self.processor, self.seconds = transformers.AutoProcessor.from_pretrained(model), Counter[str]()
        self.batch = batch
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
        self._prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        self._process = timed(self.processor, self.seconds, "resize")
        inner = self.model.model
        for module in (inner.vision_model, inner.connector):
            module.forward = timed(module.forward, self.seconds, "tower")

    def inputs(self, pictures: list[Image.Image]) -> Any:
        images, texts = [[each] for each in pictures], [self._prompt] * len(pictures)
        return self._process(text=texts, images=images, return_tensors="pt", **ONE_TILE).to(self.model.device)

    def caption(self, pictures: list[Image.Image], tokens: int) -> None:
        for start in range(0, len(pictures), self.batch):
            inputs = self.inputs(pictures[start : start + self.batch])
            output = self.model.generate(
                **inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens
            )
            self.processor.batch_decode(output[:, -tokens:])


def speed(args: argparse.Namespace) -> None:
    arms: dict[str, Ours | Theirs] = {"recaption w8a8kv8": Ours(args.model)}
    if args.float_tower:
        arms["recaption, float tower"] = Ours(args.model, tower_precision="w16a16")
    for batch in args.batches:
        arms[f"transformers {args.dtype}, batch {batch}"] = Theirs(args.model, args.dtype, batch)
    print(f"{args.count} pictures, {args.tokens} tokens each\n")
    print("| Engine | Round | Pictures/s | Resize, ms | Tower, ms | Language model, ms |\n|" + "---|" * 6)
    for arm in arms.values():
        arm.caption(read_pictures(args.folder, 2), 4)
    for turn in range(args.rounds):
        pictures = read_pictures(args.folder, args.count, first=2 + turn * args.count)
        for name, arm in arms.items():
            arm.seconds.clear()
            timed(arm.caption, arm.seconds, "all")(pictures, args.tokens)
            whole, resize, tower = (arm.seconds[part] / args.count for part in ("all", "resize", "tower"))
            parts = " | ".join(f"{1000 * each:,.0f}" for each in (resize, tower, whole - resize - tower))
            print(f"| {name} | {turn + 1} | {1 / whole:.2f} | {parts} |", flush=True)


def accuracy(args: argparse.Namespace) -> None:
    """Scores each engine along the captions that transformers writes in float32."""
    pictures, theirs = read_pictures(args.folder, args.count), Theirs(args.model)
    answers, references, features = [], [], []
    theirs.model.model.connector.register_forward_hook(lambda *call: features.append(call[2][0].cpu()))
    for picture in pictures:
        options = {"max_new_tokens": args.tokens, "output_logits": True, "return_dict_in_generate": True}
        output = theirs.model.generate(**theirs.inputs([picture]), do_sample=False, **options)
        references.append(torch.cat(output.logits).cpu().double().log_softmax(-1))
        answers.append(output.sequences[0, -len(output.logits) :].tolist())
    print(f"{len(pictures)} pictures, {sum(map(len, answers))} tokens\n")
    print("| Tower | Language model | Error of the tower's rows | Mean KL | Same top token |\n|" + "---|" * 5)
    for tower, precision in (("w8a8", "w16a16"), ("w16a16", "w8a8kv8"), ("w8a8", "w8a8kv8")):
        ours = Ours(args.model, precision=precision, dtype="float32", tower_precision=tower)
        divergences, agreements, errors = [], [], []
        for picture, answer, reference, exact in zip(pictures, answers, references, features, strict=True):
            predicted = predictions(ours, picture, answer)
            divergences += (reference.exp() * (reference - predicted)).sum(-1).tolist()
            agreements += (reference.argmax(-1) == predicted.argmax(-1)).tolist()
            rows = ours.engine.sight.embed(ours.engine.prepare_media(picture).views[0]).cpu()
            errors.append(float((rows - exact).norm() / exact.norm()))
        error, kl, same = map(statistics.fmean, (errors, divergences, agreements))
        print(f"| {tower} | {precision} | {error:.1%} | {kl:.4f} | {same:.1%} |", flush=True)


def predictions(ours: Ours, picture: Image.Image, answer: list[int]) -> torch.Tensor:
    """The log-probabilities before each token of `answer`, which the engine is made to write."""
    rows = []

    def follow(generated: list[int], logits: torch.Tensor) -> torch.Tensor:
        rows.append(logits.double().log_softmax(-1))
        return logits.index_fill(0, torch.tensor(answer[len(generated)]), 1e9)

    options = {"max_tokens": len(answer), "ignore_eos": True, "logits_processors": [follow]}
    ours.run([picture], SamplingParams(temperature=0, **options))
    return torch.stack(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=("speed", "accuracy"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--count", type=int, default=32, help="pictures a round")
    parser.add_argument("--tokens", type=int, default=64, help="of each caption")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--batches", type=int, nargs="*", default=[8, 32], help="transformers' batch sizes")
    parser.add_argument("--dtype", default="float32", help="transformers' type")
    parser.add_argument("--float-tower", action="store_true", help="also time our engine with one")
    args = parser.parse_args()
    print(args.model, describe_machine(), sep="\n")
    {"speed": speed, "accuracy": accuracy}[args.measure](args)


if __name__ == "__main__":
    main()
