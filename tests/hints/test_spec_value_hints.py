"""The hints for a spec key that is invalid, unknown or missing."""

from hints.scenarios import (
    NO_INTERVAL,
    STORED,
    UNIT_DOMAIN,
    VALID_SPEC,
    Scenario,
    assert_fix_succeeds,
    make_profiles,
    make_tables,
    parametrize_fixes,
)

COVERAGE = "splits.test.coverage"
TWO_OUTPUTS = (
    STORED | make_tables(z=lambda t: -t.y, z_pred=lambda t: -t.y_pred) | {"outputs": ["y", "z"]}
)


def make_waiver(case, model="ab" * 6):
    return {"waivers": [{"case": case, "model": model, "reason": "Reviewed."}]}


def make_splits(*names):
    return {"splits": dict.fromkeys(names, VALID_SPEC["splits"]["test"])}


SCENARIOS = [
    Scenario("spec-unsupported-version", {"conformal": 2}, {"Set 1": {"conformal": 1}}),
    Scenario(
        "spec-unknown-key",
        {"confidense": 0.9},
        {"'confidence'": {"confidense": None, "confidence": 0.9}},
    ),
    Scenario(
        "spec-unknown-choice",
        {"outputs.y.transform": "ln"},
        {"log": {"outputs.y.transform": "log"}},
    ),
    Scenario(
        "spec-unknown-choice",
        {COVERAGE: "exchangable"},
        {"'exchangeable'": {COVERAGE: "exchangeable"}, "[low, high]": {COVERAGE: [0.8, 1]}},
    ),
    Scenario(
        "spec-unknown-choice",
        make_profiles() | {"outputs.y.cover": "all"},
        {
            "cells": {"outputs.y.cover": "cells"},
            "whole": {"outputs.y.cover": "whole"},
            "0.95": {"outputs.y.cover": 0.95},
        },
    ),
    Scenario(
        "spec-unknown-name",
        {COVERAGE: {"Y": "exchangeable"}},
        {"'y'": {COVERAGE: {"y": "exchangeable"}}},
    ),
    Scenario(
        "spec-unknown-waiver-case",
        make_waiver("coverage[y]"),
        {"'coverage[test-y]'": make_waiver("coverage[test-y]")},
    ),
    Scenario(
        "spec-unwaivable-case",
        make_waiver("exact_rank[y]"),
        {"Remove this waiver": {"waivers": None}},
    ),
    Scenario(
        "spec-invalid-hash",
        make_waiver("width[y]", "abab"),
        {"6 to 64": make_waiver("width[y]", "ababab")},
    ),
    Scenario(
        "spec-invalid-number",
        {"confidence": "0,9"},
        {"0.9": {"confidence": "0.9"}, "90%": {"confidence": "90%"}},
    ),
    Scenario(
        "spec-invalid-number",
        {"outputs.y.bounds": [0, "inf"]},
        {"null": {"outputs.y.bounds": [0, None]}},
    ),
    Scenario("spec-invalid-text", {"use": "Flux\0"}, {"null character": {"use": "Flux"}}),
    Scenario("spec-invalid-name", {"name": "flux/edge"}, {"no /": {"name": "flux-edge"}}),
    Scenario(
        "spec-invalid-function",
        {"model.python": "model.py"},
        {
            "file.py:function": {"model.python": "model.py:predict"},
            "module:function": {"model.python": "model:predict"},
        },
    ),
    Scenario("spec-out-of-range", {"confidence": 90}, {"90%": {"confidence": "90%"}}),
    Scenario(
        "spec-out-of-range", {"confidence": [0.9, 0.1]}, {"exceed 0.1": {"confidence": [0.9, 0.5]}}
    ),
    Scenario("spec-out-of-range", {"search.budget": 10}, {"1000": {"search.budget": 1_000}}),
    Scenario(
        "spec-duplicate-level", {"confidence": [0.9, "90%"]}, {"Remove one": {"confidence": [0.9]}}
    ),
    Scenario(
        "spec-duplicate-value", {"inputs": ["x", "x"]}, {"Remove the duplicate": {"inputs": ["x"]}}
    ),
    Scenario("spec-unordered-values", {COVERAGE: [1, 0.8]}, {"Swap them": {COVERAGE: [0.8, 1]}}),
    Scenario(
        "spec-unordered-values",
        {"calibration.by": {"column": "x", "edges": [0.7, 0.5]}},
        {"[0.5, 0.7]": {"calibration.by.edges": [0.5, 0.7]}},
    ),
    Scenario(
        "spec-empty-value",
        {"model.files": []},
        {
            "at least one name": {"model.files": ["notes.txt"], "./notes.txt": "1"},
            "remove the key": {"model.files": None},
        },
    ),
    Scenario(
        "spec-empty-value", {"guard.box": {}}, {"at least one entry": {"guard.box.x": [0, 1]}}
    ),
    Scenario("spec-wrong-type", {COVERAGE: [0, 8, 1]}, {"with a point": {COVERAGE: [0.8, 1]}}),
    Scenario(
        "spec-wrong-type",
        {"calibration": "cal.csv"},
        {"keys such as data": {"calibration": {"data": "cal.csv"}}},
    ),
    Scenario(
        "spec-wrong-type",
        {"no_interval": False},
        {"Remove the key": {"no_interval": None}, "a reason": NO_INTERVAL},
    ),
    Scenario(
        "spec-exactly-one-key",
        {"model.sha256": "ab" * 32},
        {"python": {"model.sha256": None}, "sha256": {"model.python": None}},
    ),
    Scenario(
        "spec-exactly-one-key",
        {"splits.test.where.x": {"values": [1], "min": 0}},
        {"a range": {"splits.test.where.x.values": None}},
    ),
    Scenario(
        "spec-missing-key",
        {COVERAGE: None},
        {"exchangeable": {COVERAGE: "exchangeable"}, "conservative": {COVERAGE: "conservative"}},
    ),
    Scenario("spec-missing-key", {"inputs": None}, {"List the input columns": {"inputs": ["x"]}}),
    Scenario(
        "spec-missing-key",
        {"calibration": None},
        {
            "Add it": {"calibration.data": "cal.csv"},
            "`no_interval: <reason>`, and omit `calibration` and `splits`": NO_INTERVAL,
        },
    ),
    Scenario(
        "spec-missing-key",
        UNIT_DOMAIN | {"inputs": ["x", "y_pred"]},
        {"a range for y_pred": {"domain.y_pred": [10, 40]}},
    ),
    Scenario(
        "spec-missing-claim",
        TWO_OUTPUTS | {COVERAGE: {"y": "exchangeable"}},
        {"a claim": {f"{COVERAGE}.z": "exchangeable"}, "`measured`": {f"{COVERAGE}.z": "measured"}},
    ),
    Scenario(
        "spec-nothing-claimed",
        {COVERAGE: "measured"},
        {"`exchangeable`": {COVERAGE: "exchangeable"}, "[low, high]": {COVERAGE: [0.8, 1]}},
    ),
    Scenario(
        "spec-reserved-name",
        make_tables(joint=lambda t: t.y) | {"joint": True, "outputs": ["joint"]},
        {"Rename the output": {"outputs": ["y"]}},
    ),
    Scenario("spec-label-as-input", {"inputs": ["x", "y"]}, {"Use an input": {"inputs": ["x"]}}),
    Scenario(
        "spec-label-as-input",
        STORED | {"outputs.y.prediction": "y"},
        {"a column of predictions": {"outputs.y.prediction": "y_pred"}},
    ),
    Scenario(
        "spec-duplicate-case",
        STORED
        | make_tables(**{"b-y": lambda t: t.y, "b-y_pred": lambda t: t.y_pred})
        | {"outputs": ["y", "b-y"]}
        | make_splits("a", "a-b"),
        {"Rename one split": make_splits("a", "c")},
    ),
]


@parametrize_fixes(SCENARIOS)
def test_following_hint_resolves_error(workspace, scenario, hint_part):
    assert_fix_succeeds(workspace, scenario, hint_part)
