"""What a batch measured, and its line in each file."""

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

GLOBAL, DISPERSED, DETAILS = "global_stats.csv", "dispersed_stats.csv", "rollout_details.jsonl"
STATE = ".recaption"
TIMINGS = f"{STATE}/timings.jsonl"
_LINE_BREAK = re.compile("[\x85\u2028\u2029]")  # JSON allows these, and `str.splitlines` cuts at them.


class Timing(NamedTuple):
    """One rollout. Its seconds count from the sending of the try that succeeded."""

    tokens: int
    first_token_seconds: float
    seconds: float
    tries: int
    cut_off: bool


@dataclass(frozen=True)
class Group:
    """A prompt's rollouts."""

    prompt_text: str
    responses: Sequence[str]
    timings: Sequence[Timing]


@dataclass(frozen=True)
class Batch:
    index: int
    seconds: float
    groups: Sequence[Group]

    @property
    def tokens(self) -> int:
        return sum(timing.tokens for group in self.groups for timing in group.timings)

    def lines(self) -> dict[str, bytes]:
        lengths = [[timing.tokens for timing in group.timings] for group in self.groups]
        least, most = list(map(min, lengths)), list(map(max, lengths))
        means, rate = [round(fmean(each), 2) for each in lengths], self.tokens / self.seconds
        mean, speed = self.tokens / sum(map(len, lengths)), (f"{self.seconds:.2f}", f"{rate:.2f}")
        details = [
            {
                "batch_index": self.index,
                "prompt_text": group.prompt_text,
                "rollouts": [
                    {"response": response, "token_length": timing.tokens}
                    for response, timing in zip(group.responses, group.timings, strict=True)
                ],
                "total_time": self.seconds,
                "throughput_tokens_per_sec": rate,
            }
            for group in self.groups
        ]
        timings = [timing._asdict() for group in self.groups for timing in group.timings]
        return {
            GLOBAL: _csv_line(self.index, min(least), max(most), f"{mean:.2f}", self.tokens, most, *speed),
            DISPERSED: _csv_line(self.index, lengths, least, most, means, *speed),
            DETAILS: _json_line(details),
            TIMINGS: _json_line({"batch_index": self.index, "seconds": self.seconds, "rollouts": timings}),
        }


def _csv_line(*cells: object) -> bytes:
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue().encode()


def _json_line(value: object) -> bytes:
    text = _LINE_BREAK.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))
    return f"{text}\n".encode()


_SPEED = ("completion_time", "throughput_tokens_per_sec")
HEADERS = {
    GLOBAL: _csv_line(
        "batch_index",
        *(f"{kind}_response_tokens" for kind in ("min", "max", "avg", "total", "group_max")),
        *_SPEED,
    ),
    DISPERSED: _csv_line("batch_index", "rollout_lengths", "min_length", "max_length", "avg_length", *_SPEED),
    DETAILS: b"",
    TIMINGS: b"",
}
"""What each file begins with."""
