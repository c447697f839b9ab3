"""The hints for a spec file's YAML syntax and its `extends` chain."""

import shutil
from pathlib import Path

import pytest
import yaml

from hints.scenarios import (
    VALID_SPEC,
    RejectedError,
    Scenario,
    assert_fix_succeeds,
    parametrize_fixes,
)
from pytest_conformal import certify
from support import Project

VALID_TEXT = yaml.safe_dump(VALID_SPEC, sort_keys=False)


def run_spec_file(workspace):
    workspace.require_certified(certify("specs/a.yaml"))


def write_spec(content, **other_specs):
    """Write specs/a.yaml and the other specs beside copies of the project's files, and run it."""

    def copy_files(workspace):
        for name in ("model.py", "cal.csv", "test.csv"):
            shutil.copy(name, Path("specs", name))

    files = {f"./specs/{stem}.yaml": text for stem, text in ({"a": content} | other_specs).items()}
    return [files, copy_files, run_spec_file]


def run_pytest(workspace):
    if pytest.main(["specs"]):
        cases = Project(Path.cwd()).read_results()["cases"]
        raise RejectedError({case["code"]: case["message"] for case in cases})


def append_lines(text):
    return write_spec(f"{VALID_TEXT}{text}\n")


def make_aliases(level_count):
    lines = (f"x-{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(level_count))
    return append_lines("\n".join(["x-0: &a0 0", *lines]))


WAIVER = f"waivers: [{{case: %s, model: {'ab' * 6}, reason: Reviewed.}}]"
INIT = "init --model model.py:predict --calibration cal.csv --test test.csv --inputs x --name a"
VALID = append_lines("")
SCENARIOS = [
    Scenario(
        "spec-duplicate-name",
        [*write_spec(VALID_TEXT, b=f"{VALID_TEXT}name: a"), run_pytest],
        {"a unique `name`": [{"./specs/b.yaml": f"{VALID_TEXT}name: b"}, run_pytest]},
    ),
    Scenario("spec-unreadable", run_spec_file, {"Check its path": VALID}),
    Scenario("spec-too-large", append_lines("# 1,2\n" * 50_000), {"Move the data": VALID}),
    Scenario(
        "spec-invalid-encoding",
        write_spec(f"{VALID_TEXT}use: Débit".encode("latin-1")),
        {"as UTF-8": append_lines("use: Débit")},
    ),
    Scenario(
        "spec-empty",
        write_spec(""),
        {
            "Delete it, and run `pytest-conformal init`": [
                {"./specs/a.yaml": None},
                INIT,
                run_spec_file,
            ]
        },
    ),
    Scenario(
        "spec-invalid-yaml",
        append_lines("search:\n\tseed: 1"),
        {"never tabs": append_lines("search:\n  seed: 1")},
    ),
    Scenario(
        "spec-invalid-yaml",
        append_lines(WAIVER % "width[y]"),
        {"quote strings": append_lines(WAIVER % "'width[y]'")},
    ),
    Scenario(
        "spec-invalid-yaml",
        append_lines("use:\N{NO-BREAK SPACE}Flux"),
        {"no-break spaces": append_lines("use: Flux")},
    ),
    Scenario(
        "spec-unsupported-tag",
        append_lines("use: !flux model"),
        {
            "Remove it": append_lines("use: model"),
            "quote the value": append_lines("use: '!flux model'"),
        },
    ),
    Scenario(
        "spec-invalid-merge",
        append_lines("x-a: &a {seed: 1}\nsearch: {<<: a}"),
        {"a mapping": append_lines("x-a: &a {seed: 1}\nsearch: {<<: *a}")},
    ),
    Scenario(
        "spec-invalid-key", append_lines("[use]: Flux"), {"a string": append_lines("use: Flux")}
    ),
    Scenario(
        "spec-duplicate-key", append_lines("use: a\nuse: b"), {"Remove one": append_lines("use: b")}
    ),
    Scenario("spec-too-many-values", make_aliases(5), {"fewer aliases": make_aliases(2)}),
    Scenario(
        "spec-too-deep",
        append_lines("x-a: &a [1, *a]"),
        {"recursive alias": append_lines("x-a: &a [1]")},
    ),
    Scenario(
        "spec-missing-value",
        append_lines("confidence:"),
        {"Set a value": append_lines("confidence: 0.9"), "remove the key": VALID},
    ),
    Scenario(
        "spec-unknown-key",
        append_lines("search: {seed: 1,0}"),
        {"with a point": append_lines("search: {seed: 1.0}")},
    ),
    Scenario(
        "spec-wrong-type", append_lines("use: [flux]"), {"Quote it": append_lines("use: '[flux]'")}
    ),
    Scenario(
        "spec-wrong-type",
        write_spec(VALID_TEXT.replace("- y", "- y: {unit: m}")),
        {"remove the `-`": write_spec(VALID_TEXT.replace("- y", "  y: {unit: m}"))},
    ),
    Scenario(
        "spec-wrong-type",
        write_spec("extends: [b.yaml]", b=VALID_TEXT),
        {"the path of one file": write_spec("extends: b.yaml")},
    ),
    Scenario(
        "spec-base-missing",
        write_spec("extends: specs/b.yaml", b=VALID_TEXT),
        {"relative to this file": write_spec("extends: b.yaml")},
    ),
    Scenario(
        "spec-base-cycle",
        write_spec("extends: b.yaml", b=f"{VALID_TEXT}extends: a.yaml"),
        {"Remove this `extends`": write_spec("extends: b.yaml", b=VALID_TEXT)},
    ),
    Scenario(
        "spec-base-invalid",
        write_spec(f"{VALID_TEXT}extends: b.yaml", b="- use: Flux"),
        {"a mapping": [{"./specs/b.yaml": "use: Flux"}, run_spec_file]},
    ),
]


@parametrize_fixes(SCENARIOS)
def test_following_hint_resolves_error(workspace, scenario, hint_part):
    assert_fix_succeeds(workspace, scenario, hint_part)
