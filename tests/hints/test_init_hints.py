"""The hints of `init`. After each fix, the spec that it writes must be certified."""

from pathlib import Path

import numpy as np

from hints.scenarios import (
    Scenario,
    assert_fix_succeeds,
    generate_columns,
    make_model,
    make_tables,
    parametrize_fixes,
)
from pytest_conformal import certify
from support import Project

MODEL, TABLES = "--model model.py:predict", "--calibration cal.csv --test test.csv"
COLUMNS = "--inputs x --outputs y"
INIT = f"init {MODEL} {TABLES}"
INIT_SPLIT = f"init {MODEL} {COLUMNS} --data all.csv --split-column role"


def run_generated_spec(workspace):
    workspace.require_certified(certify(max(Path("specs").glob("*.yaml"))))


def paste_suggested_code(workspace):
    Path("verification/conftest.py").write_text(workspace.message.partition("\n\n")[2])


def collect_generated_spec(workspace):
    assert (
        "specs/model.yaml::" in Project(Path.cwd()).run_pytest("verification", "--co", "-q").stdout
    )


def init_and_run(command, edit=()):
    return [dict(edit), command, run_generated_spec]


def make_single_table(*roles):
    return {"./all.csv": generate_columns(0, 800, role=lambda t: np.array(roles)[t.index % 2])}


VALID = init_and_run(f"{INIT} {COLUMNS}")
TAKEN_CONFTESTS = {
    "./verification/conftest.py": "",
    "./verification/test_conformal/conftest.py": "",
}

SCENARIOS = [
    Scenario("function-invalid-reference", f"init --model model.py {TABLES}", {MODEL: VALID}),
    Scenario(
        "init-missing-option",
        [make_single_table("cal", "test"), f"init {MODEL} --data all.csv"],
        {"--calibration and --test": VALID, "--data and --split-column": init_and_run(INIT_SPLIT)},
    ),
    Scenario(
        "init-unknown-split",
        [make_single_table("a", "test"), INIT_SPLIT],
        {"--calibration VALUE": init_and_run(f"{INIT_SPLIT} --calibration a")},
    ),
    Scenario(
        "init-duplicate-split",
        [make_single_table("a", "b"), f"{INIT_SPLIT} --calibration a --test a b"],
        {"one role": init_and_run(f"{INIT_SPLIT} --calibration a --test b")},
    ),
    Scenario(
        "init-duplicate-name",
        [*VALID, f"{INIT} {COLUMNS}"],
        {"a different --name": init_and_run(f"{INIT} {COLUMNS} --name second")},
    ),
    Scenario("init-label-as-input", f"{INIT} --inputs x y --outputs y", {"disjoint": VALID}),
    Scenario(
        "init-no-stored-predictions",
        [make_tables(y_pred=None, estimate=lambda t: t.y_pred), f"init --stored model.py {TABLES}"],
        {"y_pred": init_and_run(f"init --stored model.py {TABLES}", make_tables())},
    ),
    Scenario(
        "init-ambiguous-columns",
        [
            make_tables(y=None, x=None, a=lambda t: t.x, b=lambda t: t.x + t.error / 30)
            | make_model("x[:, 0]"),
            INIT,
        ],
        {"--inputs and --outputs": init_and_run(f"{INIT} --inputs a --outputs b")},
    ),
    Scenario(
        "init-no-skill",
        [
            make_tables(
                x=lambda t: t.rng.uniform(size=400), y=None, a=lambda t: t.x, b=lambda t: t.y
            ),
            INIT,
        ],
        {"--inputs and --outputs": init_and_run(f"{INIT} --inputs a --outputs b")},
    ),
    Scenario(
        "init-incompatible-columns",
        [
            make_tables(y=None, y_pred=None, a=1.0, b=lambda t: t.y, c=1.0)
            | make_model("10 + 30 * x.reshape(len(x))"),
            INIT,
        ],
        {"--inputs and --outputs": init_and_run(f"{INIT} --inputs x --outputs b")},
    ),
    Scenario(
        "init-unknown-transform",
        f"{INIT} {COLUMNS} --transform logs",
        {"'log'": init_and_run(f"{INIT} {COLUMNS} --transform log")},
    ),
    Scenario(
        "init-unknown-output",
        f"{INIT} {COLUMNS} --transform Y=log",
        {"'y'": init_and_run(f"{INIT} {COLUMNS} --transform y=log")},
    ),
    Scenario(
        "init-tables-too-small",
        [make_tables(row_count=5), f"{INIT} {COLUMNS}"],
        {"Add rows": [make_tables(), "plan", *VALID]},
    ),
    Scenario(
        "init-write-failed",
        [{"./specs": "a file"}, f"{INIT} {COLUMNS}"],
        {"rename the file": [lambda _: Path("specs").rename("notes"), *VALID]},
    ),
    Scenario(
        "init-conftest-exists",
        [TAKEN_CONFTESTS, f"{INIT} {COLUMNS}"],
        {"Add this to the first": [paste_suggested_code, *VALID, collect_generated_spec]},
    ),
]


@parametrize_fixes(SCENARIOS)
def test_following_hint_resolves_error(workspace, scenario, hint_part):
    assert_fix_succeeds(workspace, scenario, hint_part)
