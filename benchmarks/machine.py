"""Names the machine that a figure was measured on."""

import platform
import re
from pathlib import Path

from recaption.kernels.host import usable_cpus


def chip_name():
    info = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", info.read_text())) if info.exists() else {}
    name = facts.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in facts:  # A virtual machine's model name may leave the generation out.
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    return f"{name}, {usable_cpus()} cores"
