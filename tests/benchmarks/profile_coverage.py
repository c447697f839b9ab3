"""Measure where the bands of `ec-profile` cover the test profiles, for three choices of keys.

Run: python tests/benchmarks/profile_coverage.py
"""

from pathlib import Path

import numpy as np
import xarray as xr
from onnxruntime import InferenceSession

from pytest_conformal import certify
from pytest_conformal.serving.predictor_builder import build_predictor

REPOSITORY = Path(__file__).parents[2]
DIRECTORY = REPOSITORY / "fixtures/ec-profile"


def print_coverage(score, cover):
    keys = {
        "extends": REPOSITORY / "specs/ec-profile.yaml",
        "outputs": {"p_dep": {"score": score, "cover": cover}, "deposited_power": None},
        "domain": "none",
    }
    certificate, table = certify(keys), xr.load_dataset(DIRECTORY / "test.nc")
    predictor = build_predictor(certificate.record_data, None)  # a rejected record has bands too
    inputs = {name: table[name].values for name in certificate.record_data.inputs}
    x = np.column_stack(list(inputs.values())).astype(np.float32)
    (profiles,) = InferenceSession(DIRECTORY / "model.onnx").run(None, {"x": x})
    interval, labels = predictor.outputs["p_dep"], table.p_dep.values
    prediction = interval.method.build_prediction(
        {"prediction": np.float64(profiles)}, None, inputs
    )
    lower, upper = interval.compute_bounds(prediction)
    covered_mask = (lower <= labels) & (labels <= upper)
    peaks = labels.max(axis=1, keepdims=True)
    figures = {
        "all cells": covered_mask.mean(),
        "label is 0": covered_mask[labels == 0].mean(),
        "label over 0": covered_mask[labels > 0].mean(),
        "over a tenth of the peak": covered_mask[labels > peaks / 10].mean(),
        "peak": covered_mask[labels == peaks].mean(),
        "whole profiles": covered_mask.all(axis=1).mean(),
        "mean half-width": certificate.record_data.outputs["p_dep"].mean_half_width,
        "fraction of labels that are 0": (labels == 0).mean(),
    }
    print(f"score: {score}, cover: {cover}: {certificate.verdict}, lower bound {certificate.shown}")
    print(*(f"  {name}: {value:.3f}" for name, value in figures.items()), sep="\n")


if __name__ == "__main__":
    for score, cover in [("learned", "whole"), ("learned", "cells"), ("absolute", "cells")]:
        print_coverage(score, cover)
