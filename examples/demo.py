"""Rewrite a copy of the example shard, and print each caption before and after.

Arguments are passed on to `recaption rewrite`:

    python examples/demo.py --model HuggingFaceTB/SmolLM2-360M-Instruct

The example's captions are model-written, and describe no real pictures.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

EXAMPLE = Path(__file__).with_name("shard-000000.json")


def show(label: str, text: str) -> None:
    print(textwrap.fill(text, width=100, initial_indent=f"  {label:8}", subsequent_indent=" " * 10))


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        shard = Path(shutil.copy(EXAMPLE, folder))
        recaption = [sys.executable, "-m", "recaption"]
        code = subprocess.run([*recaption, "rewrite", "--data_path", folder, *sys.argv[1:]]).returncode
        if code not in (0, 3):  # 3 means that some rows failed, which is shown below.
            return code
        status = subprocess.run(
            [*recaption, "status", "--data_path", folder, "--failures"], capture_output=True
        )
        failures = {row["key"]: row["detail"] for row in map(json.loads, status.stdout.splitlines())}
        before, after = json.loads(EXAMPLE.read_bytes()), json.loads(shard.read_bytes())

    for key, row in before.items():
        print(f"\n{key}")
        show("before:", *row.values())
        for _, text in after[key].items() - row.items():
            show("after:", text)
        if key in failures:
            show("failed:", failures[key])
    return code


if __name__ == "__main__":
    sys.exit(main())
