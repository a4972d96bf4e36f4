from pathlib import Path

from benchmarks.peers.measure import fault_in
from benchmarks.peers.recaption_arm import Recaption
from benchmarks.peers.workloads import Workloads
from recaption import EngineArgs
from tests.tiny import save_tiny_model


def test_our_arm_does_the_workload(tiny_model, captions):
    workload = Workloads(captions, str(tiny_model)).rewrite(2)
    arm = Recaption({"model": str(tiny_model), "threads": 1, "settings": {"max_model_len": workload.context}})
    before = arm.counters()["native_seconds"]
    assert fault_in(arm.generate(workload.prompts, workload.max_tokens, workload.exact), workload) is None
    assert arm.counters()["native_seconds"] > before
    assert arm.about()["weights"] == "w8a8kv8"


def test_the_bare_engine_repeats_the_workers_retries(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import worker_rate

    save_tiny_model(tmp_path, max_position_embeddings=2048)  # For distill's instruction, at a byte a token.
    captions = [f"A red boat lies at pier {number}." for number in range(3)]
    flags = ["--max-new-tokens", "3", "--max-attempts", "2"]
    result = worker_rate.measure(EngineArgs(str(tmp_path), threads=1), captions, 2, flags)
    assert (result["captions"], result["requests"]) == (2, 4)  # A random model's answers are all rejected.
    assert result["worker"]["computed_tokens"] > 0
    assert all(0 < result[side]["outside_native"] < 1 for side in ("worker", "bare"))
