"""The time of each command, and of each feature under pytest, as a multiple of a plain session's.

Run: python tests/benchmarks/feature_commands.py DIRECTORY [--rows REGEX] [--sizes SIZE...] [--cpu]
"""

import io
import shutil
import sys
from contextlib import chdir, redirect_stdout
from copy import replace
from functools import cache, partial
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.feature_projects import BASELINE, FEATURES, NEWER_FEATURES, OUTPUTS, create_project
from benchmarks.timing import Benchmark
from support import Project

_SELECT = ("select", "specs/m.yaml", "specs/train.parquet", "--output=rows.csv", "--count=1000")
_PLAN_GROUPS = ("plan", "--demonstrate", "0.87", "--rows-per-run", "50", "--correlation", "0.3")


def run_checked_process(run_process, *arguments):
    process = run_process(*arguments)
    assert process.returncode == 0, process.stdout


def run_session(project):
    """Run pytest in this process, which excludes start-up but includes the report.

    The disabled plugin collects garbage, which takes longer than a small spec in this process.
    """
    with chdir(project.root), redirect_stdout(io.StringIO()) as output:
        pytest.main(["specs/m.yaml", "--rootdir=.", "--capture=no", "-pno:unraisableexception"])
    # Among so many valid specs, a test may reject one by chance. An error would write no record.
    assert any(project.root.glob("reports/records/m/*.json")), output.getvalue()


def write_spec(project, feature):
    shutil.rmtree(project.root / "reports", ignore_errors=True)
    project.write_spec(**FEATURES[feature])


def prepare_session(project, feature=BASELINE):
    write_spec(project, feature)
    return partial(run_session, project)


def prepare_pytest(project):
    write_spec(project, BASELINE)
    return partial(run_checked_process, project.run_pytest, "specs/m.yaml")


def prepare_command(project, arguments, feature=BASELINE):
    write_spec(project, feature)
    return partial(run_checked_process, project.run_cli, *arguments)


def prepare_approval(project, feature=BASELINE):
    prepare_session(project, feature)()
    return partial(run_checked_process, project.run_cli, "approve")


def prepare_monitor(project, feature=BASELINE):
    prepare_approval(project, feature)()
    arguments = ("monitor", "specs/m.yaml", "specs/train.parquet")
    return partial(run_checked_process, project.run_cli, *arguments)


def run_init(project):
    directory = project.root / "init"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    options = ["--model", "../specs/m.py:predict", "--inputs", "x", "--outputs", *OUTPUTS]
    options += ["--calibration", "../specs/cal.parquet", "--test", "../specs/test.parquet"]
    run_checked_process(Project(directory).run_cli, "init", *options)


# Each function takes a project, and returns the action to time.
COMMANDS = {
    "pytest": prepare_pytest,
    "approve": prepare_approval,
    "monitor": prepare_monitor,
    "monitor, many small groups": partial(prepare_monitor, feature="many small groups"),
    "select": partial(prepare_command, arguments=_SELECT),
    "select, many small groups": partial(
        prepare_command, arguments=_SELECT, feature="many small groups"
    ),
    "init": lambda project: partial(run_init, project),
}
# These read no table, so only the first size is run.
TABLE_FREE_COMMANDS = {
    "schema": partial(prepare_command, arguments=["schema"]),
    "plan": partial(prepare_command, arguments=["plan", "--detect", "0.89"]),
    "plan, groups": partial(prepare_command, arguments=_PLAN_GROUPS),
}
SESSIONS = {name: partial(prepare_session, feature=name) for name in (BASELINE, *NEWER_FEATURES)}


def print_table(benchmark, title, preparers, baseline_name):
    @cache
    def measure_action(name, size):
        prepare = (COMMANDS | TABLE_FREE_COMMANDS | SESSIONS)[name]
        action = prepare(create_project(benchmark.directory, size))
        if name in SESSIONS and size == benchmark.sizes[0]:
            action()  # imports the feature's libraries
        return benchmark.measure_seconds(action)

    def measure_row(name, size):
        return measure_action(name, size), measure_action(baseline_name, size)

    benchmark.print_table(title, preparers, measure_row)


def main():
    benchmark = Benchmark.from_arguments(__doc__)
    print_table(benchmark, "pytest, without start-up", SESSIONS, BASELINE)
    print_table(benchmark, "Processes", COMMANDS, "pytest")
    first_size_benchmark = replace(benchmark, sizes=benchmark.sizes[:1])
    print_table(first_size_benchmark, "Processes without tables", TABLE_FREE_COMMANDS, "pytest")


if __name__ == "__main__":
    main()
