"""Runs `bench rollouts`, and reads its files with the standard library."""

import csv
import json

import pyarrow
import pyarrow.parquet

from tests.fakes import run_command

FILES = ("global_stats.csv", "dispersed_stats.csv", "rollout_details.jsonl")


def question(number):
    return [{"role": "user", "content": f"Question {number}"}]


class Rollouts:
    def __init__(self, folder, *flags):
        self.input, self.output, self.flags = folder / "prompts.parquet", folder / "out", flags
        self.write(map(question, range(10)))

    def write(self, prompts):
        pyarrow.parquet.write_table(pyarrow.table({"prompt": list(prompts)}), self.input, row_group_size=3)

    def run(self, *flags):
        usual = "bench", "rollouts", "--input_file", self.input, "--output_dir", self.output
        return run_command(*usual, *self.flags, *flags)

    @property
    def status(self):
        return (self.output / "status.txt").read_text()

    def read(self, name):
        with (self.output / name).open(newline="", encoding="utf-8") as file:
            return list(
                csv.DictReader(file) if name.endswith("csv") else map(json.loads, file.read().splitlines())
            )

    def indices(self):
        """The batch of each line, which all three files must agree on."""
        totals, lengths, details = map(self.read, FILES)
        indices = [groups[0]["batch_index"] for groups in details]
        assert [int(row["batch_index"]) for row in totals] == indices
        assert [int(row["batch_index"]) for row in lengths] == indices
        return indices

    def files(self):
        return {path: path.read_bytes() for path in self.output.rglob("*") if path.is_file()}
