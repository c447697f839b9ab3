"""Predictions that are copies of the labels."""

import numpy as np
import pytest

from pytest_conformal import certify
from support import MODEL_SHA256

CODE = "width-predictions-equal-labels"
COPY_FUNCTIONS = {
    "exact": lambda labels: labels,
    "float32": lambda labels: labels.astype(np.float32),
    "float32 text": lambda labels: labels.astype(np.float32).astype(str).astype(float),
}


@pytest.fixture
def generate_table(rng):
    def generate(predict=lambda labels: labels * rng.normal(1, 0.01, labels.shape), shape=()):
        labels = rng.uniform(1e3, 1e4, (300, *shape))
        return {"y": labels, "y_pred": predict(labels)}

    return generate


def certify_tables(calibration, test, **keys):
    spec = {
        "model": {"sha256": MODEL_SHA256},
        "outputs": ["y"],
        "calibration": {"data": calibration},
        "splits": {"test": {"data": test, "coverage": "conservative"}},
    }
    certificate = certify(spec | keys)
    return certificate.verdict, next(case for case in certificate.cases if case.check == "width")


@pytest.mark.parametrize("kind", COPY_FUNCTIONS)
@pytest.mark.parametrize(
    ("table_index", "shape", "transform"),
    [(0, (), "identity"), (1, (), "log"), (1, (3,), "signed-log")],
)
def test_copied_labels_in_one_table_are_an_error(
    generate_table, kind, table_index, shape, transform
):
    tables = [generate_table(shape=shape), generate_table(shape=shape)]
    tables[table_index] = generate_table(COPY_FUNCTIONS[kind], shape)
    verdict, case = certify_tables(*tables, outputs={"y": {"transform": transform}})
    assert (verdict, case.verdict, case.code) == ("rejected", "error", CODE)


@pytest.mark.parametrize(
    ("model", "expected"),
    [(MODEL_SHA256, ("certified", "waived")), ("cd" * 4, ("rejected", "error"))],
)
def test_waiver_accepts_only_its_exact_model(generate_table, model, expected):
    waiver = {"case": "width[y]", "model": model, "reason": "The model is the closed form."}
    tables = (generate_table(COPY_FUNCTIONS["exact"]) for _ in range(2))
    verdict, case = certify_tables(*tables, waivers=[waiver])
    assert (verdict, case.verdict) == expected


def test_errors_above_float32_rounding_are_accepted(generate_table, rng):
    tables = (generate_table(lambda y: y * rng.normal(1, 3e-7, len(y))) for _ in range(2))
    assert certify_tables(*tables)[1].code == "width-pass"


def test_constant_labels_are_accepted(generate_table):
    zeros = dict.fromkeys(["y", "y_pred"], np.zeros(300))
    assert certify_tables(generate_table(), zeros)[1].code == "width-pass"
