"""Our own engine as an arm."""

from dataclasses import asdict

from recaption import EngineArgs, LLMEngine, SamplingParams, __version__

from .arm import Answer, Arm, Json, serve


def generate(engine: LLMEngine, prompts: list[str], max_tokens: int, exact: bool) -> list[Answer]:
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=exact)
    tokens = [engine.tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts]
    for index, prompt in enumerate(tokens):
        if not engine.add_request(index, None, params, prompt):
            raise ValueError(f"a prompt of {len(prompt)} tokens does not fit the model's context")
    ended = {}
    while engine.has_unfinished_requests():
        ended |= {output["key"]: output for output in engine.step() if output["finished"]}
    return [Answer(ended[i]["text"], len(each), len(ended[i]["token_ids"])) for i, each in enumerate(tokens)]


def counters(engine: LLMEngine) -> dict[str, float]:
    totals = asdict(engine.scheduler.counters)
    if hasattr(engine.backend, "native_seconds"):  # Only the CPU back end has it.
        totals["native_seconds"] = engine.backend.native_seconds
    return totals


class Recaption(Arm):
    def __init__(self, spec: Json) -> None:
        fields = {"model": spec["model"], "threads": spec["threads"]} | spec["settings"]
        self._engine = LLMEngine(EngineArgs(**fields, ifb_mode=True, omit_prompt=True))

    def about(self) -> Json:
        config = self._engine.model_config
        return {"version": __version__, "weights": str(config.precision), "kernels": config.kernels}

    def generate(self, prompts: list[str], max_tokens: int, exact: bool) -> list[Answer]:
        return generate(self._engine, prompts, max_tokens, exact)

    def counters(self) -> dict[str, float]:
        return counters(self._engine)


if __name__ == "__main__":
    serve(Recaption)
