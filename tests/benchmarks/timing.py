"""The command line and the table that the three `feature*.py` benchmarks share."""

import argparse
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

SIZE_NAMES = ("small", "large", "tenfold")
_MAX_REPEAT_COUNT, _REPEAT_SECONDS = 300, 0.25


@dataclass(frozen=True)
class Benchmark:
    directory: Path
    rows: str
    sizes: list[str]
    cpu: bool

    @classmethod
    def from_arguments(cls, description):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("directory", type=lambda path: Path(path).resolve())
        parser.add_argument("--rows", default="", help="a regular expression that selects rows")
        parser.add_argument("--sizes", nargs="+", choices=SIZE_NAMES, default=SIZE_NAMES)
        parser.add_argument("--cpu", action="store_true", help="measure CPU time, not wall time")
        return cls(**vars(parser.parse_args()))

    def select_rows(self, names):
        return [name for name in names if re.search(self.rows, name)]

    def measure_seconds(self, action):
        """Return the shortest of as many calls as start within `_REPEAT_SECONDS`."""
        read_clock, durations = read_cpu_clock if self.cpu else time.perf_counter, []
        while len(durations) < _MAX_REPEAT_COUNT and sum(durations) < _REPEAT_SECONDS:
            start = read_clock()
            action()
            durations.append(read_clock() - start)
        return min(durations)

    def print_table(self, title, names, measure_row):
        """`measure_row(name, size)` returns the seconds of a row and of its baseline."""
        if selected_names := self.select_rows(names):
            print(f"\n| {title} | {' | '.join(self.sizes)} |\n|---|{'--:|' * len(self.sizes)}")
        for name in selected_names:
            pairs = (measure_row(name, size) for size in self.sizes)
            cells = [
                f"{seconds * 1e3:,.2f} ms, {seconds / baseline:.1f}×" for seconds, baseline in pairs
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def read_cpu_clock():
    """Include the child processes that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system
