"""The time and peak memory that loading a model takes. Linux only.

Samples the loading process's anonymous memory every millisecond. That leaves out mapped files, which the
system can drop, and the KV pool, which is untouched until it is used.
"""

import argparse
import multiprocessing
import re
import time
from pathlib import Path

from recaption import EngineArgs
from recaption.bench.machine import chip_name


def load(args):
    from recaption import LLMEngine

    print(LLMEngine.from_engine_args(args).describe())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    args = EngineArgs.from_cli_args(EngineArgs.add_cli_args(parser).parse_args())
    loader = multiprocessing.get_context("spawn").Process(target=load, args=(args,))
    start, peaks = time.perf_counter(), {"RssAnon": 0, "VmHWM": 0}
    loader.start()
    while loader.is_alive():
        status = Path(f"/proc/{loader.pid}/status").read_text()
        for name, kilobytes in re.findall(r"(RssAnon|VmHWM):\s+(\d+)", status):
            peaks[name] = max(peaks[name], int(kilobytes) * 1024)
        time.sleep(0.001)
    if loader.exitcode:
        raise SystemExit(loader.exitcode)
    print(
        f"{chip_name()}: {time.perf_counter() - start:.1f} s with imports, "
        f"peak {peaks['RssAnon'] / 1e9:.2f} GB ({peaks['VmHWM'] / 1e9:.2f} GB with mapped files)"
    )


if __name__ == "__main__":
    main()
