import re
import subprocess
import sys
from fractions import Fraction

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_conformal.api import Pipeline
from pytest_conformal.errors import InputError
from pytest_conformal.records.schema import History
from pytest_conformal.spec.loading import load_spec
from pytest_conformal.spec.requirements import extract_requirements
from support import REPOSITORY, raises_code

SPEC = """\
conformal: 1
model: {onnx: m.onnx}
inputs: [a, b]
outputs:
  y: {transform: log}
calibration: {data: cal.csv}
splits:
  test:
    data: test.csv
    coverage: exchangeable
"""


def load_text(project, text):
    return load_spec(project.write_file("m.yaml", text)).spec


def edit_spec(old, new):
    """Replace `old` in SPEC by `new`, or append `new` if `old` is empty."""
    return SPEC.replace(old, new) if old else SPEC + new


@pytest.mark.parametrize(
    ("old", "new", "line", "code", "expected_text"),
    [
        ("calibration:", "calibraton:", 6, "unknown-key", "'calibration'"),
        ("conformal", "conformall", 1, "unknown-key", "'conformal'"),
        ("conformal: 1", "conformal: 2", 1, "unsupported-version", "'2'"),
        ("log}", "lg}", 5, "unknown-choice", "'log'"),
        ("exchangeable", "exchangable", 10, "unknown-choice", "'exchangeable'"),
        ("exchangeable", "[0.95, 0.85]", 10, "unordered-values", "0.95"),
        ("exchangeable", "[85, 95]", 10, "out-of-range", "90%"),
        ("exchangeable", "{y: [85, 95]}", 10, "out-of-range", "coverage.y"),
        ("exchangeable", "[0,85, 1]", 10, "wrong-type", "comma"),
        ("exchangeable", "measured", 7, "nothing-claimed", "splits:"),
        ("exchangeable", "{z: measured}", 10, "unknown-name", "'z'"),
        ("exchangeable", "{}", 10, "missing-claim", " y."),
        ("exchangeable", "", 10, "missing-value", "splits.test.coverage:"),
        ("    data: test.csv", "    data: a.csv\n    data: b.csv", 10, "duplicate-key", "'data'"),
        ("    data: test.csv", "\tdata: test.csv", 9, "invalid-yaml", "tabs"),
        ("    data: test.csv\n", "", 8, "missing-key", "splits.test.data:"),
        ("log}", "log, max_half_width: 0,9}", 5, "unknown-key", "comma"),
        ("log}", "log, max_half_width: .nan}", 5, "invalid-number", "'.nan'"),
        ("log}", "log, score: absolute, std: s}", 5, "conflicting-keys", "`score: normalized`"),
        ("[a, b]", "[a, a]", 3, "duplicate-value", "'a'"),
        ("[a, b]", "[]", 3, "empty-value", "inputs:"),
        ("[a, b]", "[a, y]", 3, "label-as-input", "'y'"),
        ("inputs: [a, b]\n", "", 1, "missing-key", "inputs:"),
        ("{onnx: m.onnx}", "m.onnx", 2, "wrong-type", "'m.onnx'"),
        ("{onnx: m.onnx}", "{onnx: m.onnx, python: a.py:f}", 2, "exactly-one-key", "onnx, python."),
        ("{onnx: m.onnx}", "{python: a.py}", 2, "invalid-function", "file.py:function"),
        ("{onnx: m.onnx}", "{sha256: abc}", 2, "invalid-hash", "64"),
        ("cal.csv}", "cal.csv, guarantee: new-run}", 6, "missing-dependency", "`group`"),
        ("cal.csv}", "cal.csv, guarantee: newrun}", 6, "unknown-choice", "'new-run'"),
        ("v}", "v, group: r, guarantee: {probability: 0.9}}", 6, "conflicting-keys", "`new-run`"),
        ("cal.csv}", "cal.csv, guarantee: {probabilty: 0.9}}", 6, "unknown-key", "'probability'"),
        ("cal.csv}", "cal.csv, by: {column: a, edges: [2, 1]}}", 6, "unordered-values", "[2, 1]"),
        ("", "confidence: true\n", 11, "invalid-number", "'true'"),
        ("", "confidence: 90\n", 11, "out-of-range", "90%"),
        ("", "search: {budget: 7}\n", 11, "out-of-range", "1000; got 7"),
        ("", "joint: maybe\n", 11, "wrong-type", "'maybe'"),
        ("", "name: ../../elsewhere\n", 11, "invalid-name", "'../../elsewhere'"),
        ("", "name: ..\n", 11, "invalid-name", "'..'"),
        ("", "name: 'C:\\x'\n", 11, "invalid-name", "'C:\\x'"),
        ("", "guard: {box: {y: [0, 1]}}\n", 11, "label-as-input", "'y'"),
        ("", "domain: {a: [0, 1]}\n", 11, "missing-key", " b."),
        ("", "robustness: {radius: 0.01}\n", 11, "missing-dependency", "`domain`"),
        ("", "no_interval: none\n", 6, "conflicting-keys", "`no_interval`"),
        ("", "use: !include other.yaml\n", 11, "unsupported-tag", "!include"),
        ("", "---\nconformal: 1\n", 11, "invalid-yaml", "another document"),
        (SPEC, "", 1, "empty", "pytest-conformal init"),
        (SPEC, "conformal: 1\nmodel: {onnx: m.onnx}\n", 1, "missing-key", "outputs:"),
    ],
)
def test_invalid_spec_reports_code_location_and_value(project, old, new, line, code, expected_text):
    with raises_code(f"spec-{code}") as error:
        load_text(project, edit_spec(old, new))
    assert re.search(rf"m\.yaml:{line}: .*{re.escape(expected_text)}", str(error.value))


@pytest.mark.parametrize(
    "search",
    [
        "domain: {a: [0, 1], b: [0, 1]}",
        "robustness: {radius: 0.01}",
        "closed_loop: {python: a.py:f, reference: r.json, tolerances: {t: 1}}",
    ],
)
def test_search_requires_callable_model(project, search):
    with raises_code("spec-requires-model") as error:
        load_text(project, edit_spec("onnx: m.onnx", f"sha256: {'a' * 64}") + search)
    assert f":11: {search.partition(':')[0]}:" in str(error.value)


def test_scalars_are_parsed_without_yaml_implicit_typing(project):
    digits = "0123456701234567" * 4
    spec = load_text(
        project,
        f"""\ufeffconformal: 1\r
model: {{sha256: {digits}}}\r
confidence: 68%
false_alarm: 1e-3
x-defaults: &flux {{transform: signed-log, max_half_width: 010}}
outputs: {{no: *flux, on: {{<<: *flux, transform: log}}, χ_e: , 1.10: {{}}}}
calibration: {{data: my tables/cal 1.csv, where: {{run: [007, 8]}}}}
splits: {{2027-01-02: {{data: test.csv, coverage: [85 %, 1]}}}}
""",
    )
    assert (spec.model.sha256, spec.confidence, spec.false_alarm) == (
        digits,
        Fraction(17, 25),
        1e-3,
    )
    assert list(spec.outputs) == ["no", "on", "χ_e", "1.10"]
    assert [spec.outputs[name].transform for name in ("no", "on")] == ["signed-log", "log"]
    assert spec.outputs["on"].max_half_width == 10
    assert spec.calibration.data == ("my tables/cal 1.csv",)
    assert spec.calibration.where["run"].values == ("007", "8")
    assert spec.get_claims("2027-01-02")["no"].band == (0.85, 1)


def test_non_utf8_spec_reports_line(project):
    path = project.write_file("m.yaml", "")
    path.write_bytes((SPEC + "use: Température\n").encode("cp1252"))
    with raises_code("spec-invalid-encoding") as error:
        load_spec(path)
    assert re.search(r":11: .*UTF-8", str(error.value))


OVERSIZED_SPECS = {
    "aliases": "a0: &a0 [x]\n"
    + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 20}]\n" for i in range(1, 15)),
    "merges": "a0: &a0 {x: 1}\n"
    + "".join(f"a{i}: &a{i} {{<<: [{f'*a{i - 1}, ' * 20}]}}\n" for i in range(1, 15)),
    "recursion": "a: &a [*a]",
    "merged recursion": "a: &a {<<: *a}",
    "nesting": "a: " + "[" * 500 + "]" * 500,
    "endless nesting": "[" * 200_000,
    "size": "# comment\n" * 30_000,
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits")
@pytest.mark.parametrize("name", OVERSIZED_SPECS)
def test_oversized_spec_is_rejected_within_memory_limit(project, name):
    script = """
import resource, sys, pathlib
from pytest_conformal.spec.loading import load_spec
# The limit is relative, because the imports reserve memory for each BLAS thread.
status = pathlib.Path("/proc/self/status").read_text()
limit = (int(status.partition("VmData:")[2].split()[0]) << 10) + (50 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
try:
    load_spec(pathlib.Path(sys.argv[1]))
except ValueError as error:
    print(error.code, error)
"""
    path = project.write_file("m.yaml", OVERSIZED_SPECS[name])
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert re.match(r"spec-too-(large|deep|many-values) .*m\.yaml:\d+: ", output)


REFERENCE_SPECS = [
    path.read_text("utf-8") for path in sorted((REPOSITORY / "specs").glob("*.yaml"))
]
FUZZ_TOKENS = [
    *"[]{}:,&*!|>'\"#%-?\t\n\0é",
    "",
    "null",
    "[]",
    "{}",
    "1e999",
    "-1",
    "0",
    "<<",
    "*flux",
]
FUZZ_TOKENS += ["{a: b}", "[[1]]", "joint", "true", '"\\ud800"', "!!binary", "1e-999"]


@settings(max_examples=600, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(REFERENCE_SPECS), st.randoms(use_true_random=True))
def test_mutated_spec_loads_or_raises_error_with_location(project, text, random):
    tokens = re.findall(
        r"[\w./-]+|\{.*\}|\[.*\]|.|\n" if random.random() < 0.5 else r"[\w./-]+|.|\n", text
    )
    for _ in range(random.randint(1, 3)):
        tokens[random.randrange(len(tokens))] = random.choice(random.choice([FUZZ_TOKENS, tokens]))
    try:
        source = load_spec(project.write_file("m.yaml", "".join(tokens)))
        outcome = Pipeline(source, History(), "m.yaml").cases and extract_requirements(source.spec)
    except InputError as error:
        outcome = error.code.startswith("spec-") and re.search(r"m\.yaml:\d+: \S", str(error))
    assert outcome
