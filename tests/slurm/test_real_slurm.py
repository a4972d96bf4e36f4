"""On a real Slurm of one node: `RECAPTION_REAL_SLURM=1 pytest tests/slurm/test_real_slurm.py -m slow`.

It needs root and Debian's slurm-wlm. The daemons listen on the loopback, and keep their files in a temporary
folder, so a Slurm that the machine already has is left alone.
"""

import ipaddress
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.environ.get("RECAPTION_REAL_SLURM") != "1", reason="needs RECAPTION_REAL_SLURM=1"),
]

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=10
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=16
PartitionName=main Nodes=ALL Default=YES
"""


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, output("scontrol", "show", "jobs")
        time.sleep(0.5)


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        return one.getsockname()[1], two.getsockname()[1]


@pytest.fixture(scope="module")
def slurm():
    host = socket.gethostname().partition(".")[0]
    if os.geteuid() or not shutil.which("slurmctld"):
        pytest.skip("needs root and slurm-wlm")
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("Slurm binds to the host's name, which is not the loopback")
    with ExitStack() as running:
        root = Path(running.enter_context(tempfile.TemporaryDirectory()))
        running.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(root / "slurm.conf"))
        (root / "slurm.conf").write_text(CONFIG.format(host=host, root=root, ports=free_ports()))
        (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # The other wants systemd.
        (root / "munge.key").touch(0o600)
        (root / "munge.key").write_bytes(os.urandom(128))

        def start(*command):
            daemon = running.enter_context(subprocess.Popen(command, cwd=root))
            running.callback(daemon.terminate)

        files = (f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed", "log"))
        start("munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files)
        until((root / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", host)
        until(lambda: output("sinfo", "--noheader", "--format=%T") == "idle", 60)
        yield
        output("scancel", "--partition=main")
        until(lambda: not output("squeue", "--noheader"), 60)


class Array:
    def __init__(self, folder, *flags, sbatch=()):
        self._root = folder.root
        logs = f"--output={folder.root}/task %a.log"
        options = ("--", logs, "--comment", 'it\'s "quoted" #1 \\', *sbatch)
        submitted = folder.slurm("--submit", "--device", "cpu", *flags, *options)
        assert submitted.code == 0, submitted.err
        self.id = max(output("squeue", "--noheader", "--format=%F").split(), key=int)

    def log(self, task):
        path = self._root / f"task {task}.log"
        return path.read_text() if path.exists() else ""

    def facts(self, task):
        return output("scontrol", "show", "job", f"{self.id}_{task}")

    def wait(self):
        until(lambda: not output("squeue", "--noheader", f"--jobs={self.id}"))


HANG_IN_THE_FIRST_RUN = "[[ $SLURM_RESTART_COUNT ]] || export FAKE_HANG_AT=2"


@pytest.mark.usefixtures("slurm")
def test_the_time_limits_own_signal_requeues_a_task_and_it_runs_to_the_end(folder):
    names = [folder.write(6, f"{letter}.json").name for letter in "abcdefgh"]
    # The last task has the array's own job id. The first must not be requeued with it.
    folder.set_up(f"[[ $SLURM_ARRAY_TASK_ID == 0 ]] || {HANG_IN_THE_FIRST_RUN}")
    array = Array(folder, "--num_jobs", 2, sbatch=["--time=4"])
    array.wait()
    print(array.log(1))
    assert {"JobState=COMPLETED", "ExitCode=0:0", "Restarts=0"} <= set(array.facts(0).split())
    assert {"JobState=COMPLETED", "ExitCode=0:0", "Restarts=1"} <= set(array.facts(1).split())
    assert 'Comment=it\'s "quoted" #1 \\' in array.facts(0)
    first, second = array.log(1).split("work remains: requeueing")
    assert ("exited with 75 75" in first, "exited with 0 0" in second) == (True, True)
    assert second.count("Finished 10 rows") == 2  # Each worker had saved two of its twelve.
    assert all(folder.column(name=name) == folder.expected(name=name) for name in names)


@pytest.mark.usefixtures("slurm")
def test_a_task_that_slurm_requeues_resumes_and_one_that_is_cancelled_stays_so(folder):
    names = [folder.write(6, f"{letter}.json").name for letter in "abcd"]
    folder.set_up(HANG_IN_THE_FIRST_RUN)
    array = Array(folder, "--num_jobs", 2)
    until(lambda: array.log(0).count("hanging") == array.log(1).count("hanging") == 2)
    output("scontrol", "requeue", f"{array.id}_0")  # As preemption does.
    output("scancel", f"{array.id}_1")
    array.wait()
    assert {"JobState=COMPLETED", "Restarts=1"} <= set(array.facts(0).split())
    assert {"JobState=CANCELLED", "Restarts=0"} <= set(array.facts(1).split())
    assert [len(folder.column(name=name)) for name in names] == [6, 6, 2, 2], array.log(1)
