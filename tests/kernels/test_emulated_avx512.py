"""Where the CPU lacks AVX-512 VNNI, that kernel set's source is tested with its intrinsics emulated."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

from recaption.kernels import _native

ROOT = Path(__file__).parents[2]
RUN_TESTS = """
import importlib.util, sys, pytest, recaption.kernels
spec = importlib.util.spec_from_file_location("recaption.kernels._native", sys.argv[1])
recaption.kernels._native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(recaption.kernels._native)
sys.exit(pytest.main(["-q", "-k", "avx512_vnni", "tests/kernels", "tests/models"]))
"""


@pytest.mark.skipif("avx512_vnni" in _native.supported(), reason="this CPU runs the real instructions")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the AVX-512 kernels are built on x86 only")
@pytest.mark.skipif(not Path("/usr/include/simde").is_dir(), reason="needs SIMDe (libsimde-dev)")
def test_the_kernel_suite_passes_under_emulation(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    emulate = "--config-settings=cmake.define.RECAPTION_EMULATE_AVX512=ON"
    subprocess.run([*install, emulate, "--target", tmp_path, ROOT], check=True)
    (extension,) = tmp_path.glob("recaption/kernels/_native*.so")
    run = subprocess.run(
        [sys.executable, "-c", RUN_TESTS, extension], cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout.splitlines()[-1]
