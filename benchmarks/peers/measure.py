"""Times engines on a workload, and checks that each did the work."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from .arm import Answer, Json
from .engines import Engine
from .session import EngineError, Session
from .workloads import WARM_UP_TOKENS, Workload

_TOKENIZER_TOLERANCE = 0.01  # Peers have tokenizers of their own, which may split a rare character otherwise.


@dataclass
class Run:
    engine: str
    settings: Json
    about: Json = field(default_factory=dict)
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    stopped: bool = False  # It had not finished by `seconds`.
    error: str | None = None
    counters: Counter[str] = field(default_factory=Counter)
    answers: list[Answer] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return not (self.stopped or self.error)

    def outcome(self, seconds: float) -> str:
        return self.error or f"{'stopped after ' * self.stopped}{seconds:.1f} s"

    def to_json(self) -> Json:
        """Without the texts, so that a result can be published whatever the captions were."""
        facts = {name: value for name, value in vars(self).items() if name != "answers"}
        return facts | {
            "prompt_tokens": sum(answer.prompt_tokens for answer in self.answers),
            "new_tokens": [answer.new_tokens for answer in self.answers],
        }


def measure(
    engines: Sequence[Engine], workload: Workload, threads: int, limit: float = math.inf, cpu: bool = False
) -> list[Run]:
    """Load the engines afresh, and let them take turns batch by batch.

    One is stopped once it has spent `limit` seconds, which with `cpu` are those of the processor.
    """
    runs = [Run(engine.name, engine.settings) for engine in engines]
    with ExitStack() as stack:
        loaded: list[tuple[Run, Session]] = []
        for run, engine in zip(runs, engines, strict=True):
            with _noting_failure(run):
                session = Session(engine, workload.context, threads)
                stack.callback(session.close)
                run.about = session.about
                session.ask({"prompts": workload.warm_up, "max_tokens": WARM_UP_TOKENS, "exact": True})
                loaded.append((run, session))
        for prompts in workload.batches:
            job = {"prompts": prompts, "max_tokens": workload.max_tokens, "exact": workload.exact}
            for run, session in loaded:
                if run.finished:
                    with _noting_failure(run):
                        _take_turn(run, session, job, limit, cpu)
    for run in runs:
        if run.finished:
            run.error = fault_in(run.answers, workload)
    return runs


def fault_in(answers: list[Answer], workload: Workload) -> str | None:
    if len(answers) != len(workload.prompts):
        return f"it gave {len(answers)} answers to {len(workload.prompts)} prompts"
    fewest = workload.max_tokens if workload.exact else 1
    for number, answer in enumerate(answers, 1):
        if not fewest <= answer.new_tokens <= workload.max_tokens:
            wanted = f"{'exactly' if workload.exact else '1 to'} {workload.max_tokens}"
            return f"answer {number} has {answer.new_tokens} tokens instead of {wanted}"
    if not any(answer.text.strip() for answer in answers):
        return "all its answers are blank"
    lengths = list(map(len, workload.tokens))
    differing = sum(abs(answer.prompt_tokens - ours) for answer, ours in zip(answers, lengths, strict=True))
    if differing > _TOKENIZER_TOLERANCE * sum(lengths):
        return f"its prompts differ in length from the model's own by {differing} of {sum(lengths)} tokens"
    return None


def _take_turn(run: Run, session: Session, job: Json, limit: float, cpu: bool) -> None:
    start, cpu_start = session.clock(cpu=False), session.clock(cpu=True)
    end = (cpu_start - run.cpu_seconds if cpu else start - run.seconds) + limit
    reply = session.ask(job, lambda: session.clock(cpu) > end)
    run.seconds += reply["seconds"] if reply else session.clock(cpu=False) - start
    run.cpu_seconds += session.clock(cpu=True) - cpu_start
    run.stopped = not reply
    if reply:
        run.answers += (Answer(*answer) for answer in reply["answers"])
        run.counters.update(reply["counters"])


@contextmanager
def _noting_failure(run: Run) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        run.error = str(error)
