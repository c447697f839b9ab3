import re

import pytest

from pytest_conformal import certify
from pytest_conformal.spec.loading import load_spec
from support import MODEL_SHA256, raises_code

BASE = f"""\
conformal: 1
name: base
model: {{sha256: {MODEL_SHA256}}}
outputs: [y]
calibration: {{data: cal.csv}}
splits:
  test: {{data: test.csv, coverage: exchangeable, demonstrate: 0.85}}
  data: {{data: test.csv, coverage: measured, where: {{data: [a]}}}}
"""


def test_keys_merge_null_removes_key_and_paths_are_rebased(project):
    project.write_valid_tables()
    project.write_file("specs/_base.yaml", BASE)
    child = "extends: ../specs/_base.yaml\noutputs: {y: {unit: m}}\n"
    project.write_file("other/inherited.yaml", child)
    path = project.write_file(
        "other/m.yaml", child + "splits: {test: {demonstrate: null}, data: null}"
    )
    spec = load_spec(path).spec
    assert (spec.name, spec.outputs["y"].unit, list(spec.splits)) == ("m", "m", ["test"])
    assert spec.splits["test"].demonstrate is None
    assert certify(path).verdict == "certified"
    inherited = load_spec(path.with_name("inherited.yaml")).spec.splits["data"]
    assert (inherited.data, inherited.where["data"].values) == (("../specs/test.csv",), ("a",))


def test_hash_includes_every_base(project):
    first_base = project.write_file("_first.yaml", BASE)
    project.write_file("_second.yaml", "extends: _first.yaml")
    path = project.write_file("m.yaml", "extends: _second.yaml")
    original_hash = load_spec(path).sha256
    first_base.write_text(BASE.replace("0.85", "0.5"))
    assert load_spec(path).sha256 != original_hash


@pytest.mark.parametrize(
    ("base", "child", "code", "pattern"),
    [
        (BASE.replace("0.85", "most"), "", "invalid-number", r"_base\.yaml:7: splits\.test\.demon"),
        (BASE, "splits:\n  test: {demonstrat: 1}", "unknown-key", r"m\.yaml:3: .*'demonstrate'"),
        ("extends: m.yaml", "", "base-cycle", r"_base\.yaml:1: extends: .*m\.yaml"),
        ("extends: gone.yaml", "", "base-missing", r"_base\.yaml:1: extends: .*gone\.yaml"),
        ("extends: [a, b]", "", "wrong-type", r"_base\.yaml:1: extends: "),
        ("- a list", "", "base-invalid", r"m\.yaml:1: extends: .*_base\.yaml"),
    ],
)
def test_error_is_located_in_file_that_defines_key(project, base, child, code, pattern):
    project.write_file("_base.yaml", base)
    with raises_code(f"spec-{code}") as error:
        load_spec(project.write_file("m.yaml", f"extends: _base.yaml\n{child}"))
    assert re.search(pattern, str(error.value))
