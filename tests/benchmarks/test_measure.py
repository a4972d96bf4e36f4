from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from benchmarks.peers.compare import Patience
from benchmarks.peers.measure import Run, measure
from benchmarks.peers.trial import try_settings
from benchmarks.peers.workloads import Workload

WORKLOAD = Workload(["a b", "c d e"], [[1, 2], [3, 4, 5]], ["warm"], context=16, max_tokens=4, exact=True)


def test_the_warm_up_is_not_counted_and_no_text_is_recorded(fake):
    (run,) = measure([fake(seconds=50)], WORKLOAD, 1)
    assert [job["prompts"] for job in fake.jobs()] == [["warm"], ["a b", "c d e"]]
    assert (run.finished, run.seconds, run.counters) == (True, 50, {"native_seconds": 48})
    assert (run.to_json()["prompt_tokens"], run.to_json()["new_tokens"]) == (5, [4, 4])
    assert run.answers[0].text == "A secret."
    assert "secret" not in str(run.to_json())


def test_captions_alone_go_to_each_engine_in_turn(fake):
    runs = measure([fake("x", seconds=1), fake("y", seconds=3)], replace(WORKLOAD, alone=True), 1)
    turns = [(job["name"], *job["prompts"]) for job in fake.jobs()[2:]]
    assert turns == [("x", "a b"), ("y", "a b"), ("x", "c d e"), ("y", "c d e")]
    assert [run.seconds for run in runs] == [2, 6]


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("load", "cannot load the model"),
        ("crash", "MemoryError: no room"),
        ("short", "answer 1 has 3 tokens instead of exactly 4"),
        ("long", "answer 1 has 5 tokens"),
        ("missing", "1 answers to 2 prompts"),
        ("blank", "blank"),
        ("template", "by 2 of 5 tokens"),
    ],
)
def test_an_engine_that_does_other_work_fails_alone(fake, fault, error):
    bad, good = measure([fake(fault=fault), fake()], WORKLOAD, 1)
    assert error in bad.error
    assert "\n" not in bad.error
    assert good.finished


def test_a_natural_stop_may_come_early(fake):
    assert measure([fake(fault="short")], replace(WORKLOAD, exact=False), 1)[0].finished


def test_a_late_engine_is_stopped_with_its_server(fake):
    (run,) = measure([fake(fault="hang")], WORKLOAD, 1, limit=0.3, cpu=True)
    assert (run.stopped, run.error, run.answers) == (True, None, [])
    assert run.cpu_seconds >= 0.3
    with suppress(psutil.NoSuchProcess):
        server = psutil.Process(fake.jobs()[-1]["pid"])
        with suppress(psutil.TimeoutExpired):
            server.wait(0.5)
        assert server.status() == psutil.STATUS_ZOMBIE


def test_only_finished_runs_set_a_limit():
    ours, peer = Run("recaption", {}, seconds=10), Run("peer", {}, seconds=25)
    assert Patience().limit([ours, peer]) == float("inf")
    assert Patience(stop_slower=True).limit([ours]) == float("inf")
    assert Patience(stop_slower=True).limit([ours, peer]) == 25
    assert Patience(stop_slower=True).limit([peer]) == 25
    assert Patience(stop_slower=True, stop_at=2).limit([ours, peer]) == 20
    assert Patience(True, 2).limit([replace(ours, error="x"), replace(peer, stopped=True)]) == float("inf")


def test_a_trial_keeps_each_change_that_helps(fake):
    alternatives = {"seconds": [200, 60], "fault": ["short"], "extra": [5, -5], "slots": [3]}
    best, runs = try_settings(fake(alternatives=alternatives, seconds=100, extra=0), WORKLOAD, 2)
    assert best.settings == {"seconds": 60, "extra": -5}
    assert [run.seconds for run in runs] == [100, 200, 60, 60, 65, 55]
