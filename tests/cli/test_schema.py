import json

import pytest
import yaml
from jsonschema import Draft202012Validator

from pytest_conformal.errors import InputError
from pytest_conformal.spec.loading import load_spec
from support import REPOSITORY

BASE_SPEC = """
conformal: 1
model: {onnx: m.onnx}
inputs: [x]
outputs: [y]
calibration: {data: c.csv}
splits: {t: {data: t.csv, coverage: exchangeable}}
"""
SPLIT_TEMPLATE = "splits: {t: {data: t.csv, coverage: exchangeable, %s}}"
VALID_OVERRIDES = [
    "conformal: '1'",
    "x-anchors: {anything: [1, 2]}",
    "{name: 2024, use: Fluxes., joint: 'yes', confidence: 90%, false_alarm: 1e-3}",
    "model: {python: 'a.py:f', files: w.pt, returns: transformed}",
    f"model: {{sha256: {'1' * 64}, files: [a, b]}}",
    "{inputs: x, outputs: y}",
    "inputs: [no, 1]",
    "outputs: {y: }",
    "outputs: {y: {transform: log, score: quantile, unit: m, max_half_width: 1, bounds: [−1, ~]}}",
    "training: {data: [a.csv, b*.csv], drop_missing: true}",
    "calibration: {data: c.csv, by: x, guarantee: {probability: 95%}}",
    "calibration: {data: c.csv, by: {column: x, edges: [1, 2]}, group: run, guarantee: new-run}",
    "splits: {t: {data: t.csv, coverage: [85%, 1]}}",
    "splits: {t: {data: t.csv, coverage: {y: [0.8, 1]}}}",
    "splits: {t: {data: t.csv, coverage: {y: conservative}}}",
    SPLIT_TEMPLATE % "where: {a: 1, b: [x, 2], c: {min: 0, max: 1e3}, d: {values: [1]}}",
    SPLIT_TEMPLATE
    % "group: {column: run, scope: table}, demonstrate: 0.8, slices: {by: x, min: 0.7}",
    SPLIT_TEMPLATE % "group: {each: file}",
    "guard: {box: {x: [0, null]}, min_served: 80%, fallback: {python: 'f.py:f'}}",
    "guard: {column: accepted}",
    "guard: {python: 'g.py:accepts', files: [g.json]}",
    "{domain: {x: [0, 1]}, robustness: {radius: 1e-2}, search: {budget: 2e4, seed: 1}}",
    "closed_loop: {python: 's.py:run', reference: r.json, tolerances: {a: 0}, draws: 5}",
    "{max_widening: 20%, waivers: [{case: 'width[y]', model: 123456, reason: Reviewed.}]}",
]
INVALID_OVERRIDES = [
    "confidense: 0.9",
    "conformal: 2",
    "confidence: about 0.9",
    "max_widening:",
    "model: {onxx: m.onnx}",
    "outputs: {y: {transfrom: log}}",
    "outputs: {y: {transform: signedlog}}",
    "calibration: {data: c.csv, x-note: 1}",
    "calibration: {data: c.csv, guarantee: {probabilty: 0.9}}",
    "splits: {t: {data: t.csv, coverage: exchangable}}",
    "splits: {t: {data: t.csv, coverage: [0.9]}}",
    "splits: {t: {data: t.csv}}",
    SPLIT_TEMPLATE % "group: {colum: run}",
    SPLIT_TEMPLATE % "where: {a: {minimum: 0}}",
    "waivers: [{case: 'width[y]', model: abcdef, why: none}]",
]


@pytest.fixture
def validator(invoke_cli):
    return Draft202012Validator(json.loads(invoke_cli("schema").stdout))


def write_overridden_spec(project, override):
    spec = yaml.safe_load(BASE_SPEC) | yaml.safe_load(override)
    return spec, project.write_file("m.yaml", yaml.safe_dump(spec))


def test_schema_is_valid_and_accepts_the_reference_specs(validator):
    Draft202012Validator.check_schema(validator.schema)
    paths = list(REPOSITORY.glob("specs/[!_]*.yaml"))
    assert paths
    for path in paths:
        validator.validate(yaml.safe_load(path.read_bytes()))


@pytest.mark.parametrize("override", VALID_OVERRIDES)
def test_schema_and_loader_accept_valid_spec(project, validator, override):
    spec, path = write_overridden_spec(project, override)
    load_spec(path)
    validator.validate(spec)


@pytest.mark.parametrize("override", INVALID_OVERRIDES)
def test_schema_and_loader_reject_invalid_spec(project, validator, override):
    spec, path = write_overridden_spec(project, override)
    with pytest.raises(InputError):
        load_spec(path)
    assert not validator.is_valid(spec)
