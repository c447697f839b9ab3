"""Cells whose label and prediction are both 0 are no evidence of an array's coverage."""

import numpy as np
import pytest

from pytest_conformal import certify
from support import MODEL_SHA256


def build_padded_spec(rng, cover, is_grouped=False, row_count=600, **split_keys):
    """Each row has 0 to 20 real cells, followed by zeros."""

    def generate_table():
        mask = np.arange(20) < rng.integers(0, 21, (row_count, 1))
        predictions = rng.normal(0, 10, mask.shape)
        labels = predictions + rng.normal(size=mask.shape)
        table = {"x": rng.uniform(size=row_count), "y": mask * labels, "y_pred": mask * predictions}
        if not is_grouped:
            return {"data": table}
        table["run"] = np.arange(row_count) // 2
        return {"data": table, "group": {"column": "run", "scope": "table"}}

    return {
        "model": {"sha256": MODEL_SHA256},
        "inputs": ["x"],
        "outputs": {"y": {"cover": cover}},
        "calibration": generate_table(),
        "splits": {"test": generate_table() | {"coverage": "exchangeable"} | split_keys},
    }


def get_case(certificate, name="coverage[test-y]"):
    return next(case for case in certificate.cases if case.name == name)


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("cover", ["cells", "whole", 0.75])
def test_counts_and_lower_bound_exclude_padding(rng, cover, is_grouped):
    slices = {"by": "x", "min": 0.4}
    spec = build_padded_spec(rng, cover, is_grouped, demonstrate=0.5, slices=slices)
    certificate, test = certify(spec), spec["splits"]["test"]["data"]
    assert certificate.verdict == "certified", repr(certificate)
    lower, upper = certificate.record.interval("y", test["y_pred"])
    covered_mask, real_mask = (lower <= test["y"]) & (test["y"] <= upper), test["y"] != 0
    units = covered_mask[real_mask]
    if cover != "cells":
        rows = (row[mask] for row, mask in zip(covered_mask, real_mask, strict=True) if mask.any())
        units = np.array([row.mean() >= (1 if cover == "whole" else cover) for row in rows])
    figures = get_case(certificate).figures
    assert (figures["covered"], figures["total"]) == (units.sum(), len(units))
    assert certificate.shown < units.mean()
    stated_slices = get_case(certificate, "slices[test-y]").figures["slices"]
    assert sum(entry["total"] for entry in stated_slices) == len(units)


def test_joint_claim_counts_only_rows_with_a_real_cell(rng):
    spec = build_padded_spec(rng, "whole") | {"joint": True}
    expected = spec["splits"]["test"]["data"]["y"].any(axis=1).sum()
    assert get_case(certify(spec), "coverage[test-joint]").figures["total"] == expected < 600


@pytest.mark.parametrize(
    ("check", "split_keys"), [("coverage", {}), ("demonstrate", {"demonstrate": 0.8})]
)
def test_rejection_caused_by_padding_is_fixed_by_its_hint(rng, check, split_keys):
    spec = build_padded_spec(rng, 0.75, **split_keys)
    case = get_case(certify(spec), f"{check}[test-y]")
    assert case.verdict in ("fail", "inconclusive")
    assert "`cover: whole`" in case.diagnostic.hint
    spec["outputs"]["y"]["cover"] = "whole"
    assert certify(spec).verdict == "certified"


def test_hint_does_not_suggest_cover_that_is_set(rng):
    case = get_case(
        certify(build_padded_spec(rng, "whole", demonstrate=0.89)), "demonstrate[test-y]"
    )
    assert case.verdict == "inconclusive"
    assert "`cover" not in case.diagnostic.hint


def test_claim_on_split_of_only_zeros_is_an_error(rng):
    spec = build_padded_spec(rng, "cells")
    for name in "y", "y_pred":
        spec["splits"]["test"]["data"][name][:] = 0
    assert get_case(certify(spec), "overlap[test]").code == "table-all-cells-zero"
