"""OpenVINO GenAI's continuous-batching pipeline as an arm. Runs in the peers' environment."""

import openvino
import openvino_genai as genai

from .arm import Answer, Arm, Json, serve

KV_CACHE_GB = 6


class OpenVino(Arm):
    def __init__(self, spec: Json) -> None:
        properties = spec["settings"] | {"INFERENCE_NUM_THREADS": spec["threads"]}
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        scheduler.max_num_batched_tokens = properties.pop("max_num_batched_tokens")
        scheduler.cache_size = KV_CACHE_GB
        properties = {name: str(value) for name, value in properties.items()}
        self._pipeline = genai.ContinuousBatchingPipeline(spec["folder"], scheduler, "CPU", properties)
        self._tokenizer = self._pipeline.get_tokenizer()

    def about(self) -> Json:
        capabilities = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return {"version": genai.__version__, "weights": "int8", "capabilities": list(capabilities)}

    def generate(self, prompts: list[str], max_tokens: int, exact: bool) -> list[Answer]:
        config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=exact, do_sample=False)
        # By way of token ids, which its text interface does not show.
        inputs = [self._tokenizer.encode(prompt, add_special_tokens=False).input_ids for prompt in prompts]
        results = self._pipeline.generate(inputs, [config] * len(inputs))
        outputs = [result.m_generation_ids[0] for result in results]
        return [
            Answer(text, prompt.get_size(), len(output))
            for text, prompt, output in zip(self._tokenizer.decode(outputs), inputs, outputs, strict=True)
        ]


if __name__ == "__main__":
    serve(OpenVino)
