"""The width check: comparison with a constant, `max_half_width`, and output mismatches."""

import numpy as np
import pytest

from support import get_rejecting_cases

ROW_COUNT = 2_000


def evaluate_tables(project, rng, generate_columns, **keys):
    for file in ("cal.csv", "test.csv"):
        project.write_table(file, generate_columns() | {"id": rng.uniform(size=ROW_COUNT)})
    project.write_spec(inputs=["id"], **keys)
    return project.get_cases()


def sample_noise(rng, scale=1.0):
    return rng.normal(scale=scale, size=ROW_COUNT)


@pytest.mark.parametrize("correlation", [0, 0.9])
@pytest.mark.parametrize("swapped", [False, True])
def test_swapped_outputs_are_detected_despite_valid_coverage(project, rng, correlation, swapped):
    def generate_columns():
        a = sample_noise(rng)
        b = correlation * a + np.sqrt(1 - correlation**2) * sample_noise(rng)
        first, second = (b, a) if swapped else (a, b)
        return {
            "a": a + sample_noise(rng, 0.1),
            "b": b + sample_noise(rng, 0.1),
            "a_pred": first,
            "b_pred": second,
        }

    cases = evaluate_tables(project, rng, generate_columns, outputs=["a", "b"])
    assert get_rejecting_cases(cases) == ["width[a]", "width[b]"] * swapped
    assert cases["width[a]"].code == ("width-outputs-swapped" if swapped else "width-pass")
    assert (" b " in cases["width[a]"].message) == swapped


@pytest.mark.parametrize(
    ("transform", "returns", "actual_units", "expected_hint"),
    [
        ("signed-log", "physical", "transformed", "`returns: transformed`"),
        ("identity", "physical", "transformed", "`transform: signed-log`"),
        ("signed-log", "transformed", "physical", "Remove `returns: transformed`"),
        ("signed-log", "transformed", "transformed", None),
    ],
)
def test_transform_mismatch_is_detected(
    project, rng, transform, returns, actual_units, expected_hint
):
    def to_physical(values):
        return np.sign(values) * np.expm1(np.abs(values))

    def generate_columns():
        logs = rng.uniform(-2, 5, ROW_COUNT)
        predicted = to_physical(logs) if actual_units == "physical" else logs
        return {"y": to_physical(logs + sample_noise(rng, 0.1)), "y_pred": predicted}

    model = {"sha256": "ab" * 32, "returns": returns}
    cases = evaluate_tables(
        project, rng, generate_columns, model=model, outputs={"y": {"transform": transform}}
    )
    assert get_rejecting_cases(cases) == ["width[y]", "coverage[test-y]"] * bool(expected_hint)
    assert cases["width[y]"].code == ("width-wrong-units" if expected_hint else "width-pass")
    # The mismatch also causes an undercovered slice, and `by` would not correct the mismatch.
    for name in get_rejecting_cases(cases):
        assert expected_hint in cases[name].diagnostic.hint
        assert "`by" not in cases[name].diagnostic.hint


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"outputs": {"y": {"score": "normalized"}}},
        {"calibration": {"data": "cal.csv", "by": {"column": "y_std", "edges": [0.5, 1, 2]}}},
    ],
    ids=["plain", "normalized", "binned"],
)
@pytest.mark.parametrize("signal", [0, 10])
def test_constant_prediction_is_rejected_even_with_correct_std(project, rng, keys, signal):
    def generate_columns():
        std, predicted = np.exp(sample_noise(rng)), sample_noise(rng, signal)
        return {"y": predicted + std * sample_noise(rng), "y_pred": predicted, "y_std": std}

    cases = evaluate_tables(project, rng, generate_columns, **keys)
    assert get_rejecting_cases(cases) == ([] if signal else ["width[y]"])
    assert cases["width[y]"].code == ("width-pass" if signal else "width-no-skill")
    assert signal or "`inputs`" in cases["width[y]"].diagnostic.hint


@pytest.mark.parametrize("zero_fraction", [0.5, 0.88, 0.95])
@pytest.mark.parametrize("has_skill", [True, False])
def test_saturated_output_passes_only_with_skill_on_nonzero_rows(
    project, rng, zero_fraction, has_skill
):
    def generate_columns():
        nonzero_mask = rng.uniform(size=ROW_COUNT) > zero_fraction
        flux = rng.uniform(1, 5, ROW_COUNT)
        return {
            "y": nonzero_mask * flux,
            "y_pred": has_skill * (nonzero_mask * flux + sample_noise(rng, 0.01)),
        }

    # Where the label is 0, the prediction is the error, so its extreme slices are undercovered.
    splits = {"test": {"data": "test.csv", "coverage": "exchangeable", "slices": "none"}}
    cases = evaluate_tables(project, rng, generate_columns, splits=splits)
    assert get_rejecting_cases(cases) == ([] if has_skill else ["width[y]"])


@pytest.mark.parametrize(("limit", "verdict"), [(1.5, "fail"), (1.8, "pass")])
def test_max_half_width_replaces_comparison_with_constant(project, rng, limit, verdict):
    outputs = {"y": {"max_half_width": limit}}
    cases = evaluate_tables(
        project,
        rng,
        lambda: {"y": sample_noise(rng), "y_pred": np.zeros(ROW_COUNT)},
        outputs=outputs,
    )
    assert cases["width[y]"].verdict == verdict
    assert cases["width[y]"].code == ("width-pass" if verdict == "pass" else "width-too-wide")


def generate_integer_labels(rng):
    predicted = 5.6 + sample_noise(rng, 0.55)
    return {"y": (predicted + sample_noise(rng, 0.55)).round(), "y_pred": predicted}


def generate_zero_inflated_labels(rng):
    probability = rng.uniform(0, 0.5, ROW_COUNT)
    return {
        "y": (rng.uniform(size=ROW_COUNT) < probability) * rng.gamma(4, size=ROW_COUNT),
        "y_pred": 4 * probability,
    }


def generate_heavy_tailed_labels(rng):
    predicted = sample_noise(rng)
    return {"y": predicted + rng.standard_cauchy(ROW_COUNT), "y_pred": predicted}


@pytest.mark.parametrize(
    "generate_columns",
    [generate_integer_labels, generate_zero_inflated_labels, generate_heavy_tailed_labels],
)
def test_true_conditional_mean_or_median_outperforms_constant(project, rng, generate_columns):
    assert not get_rejecting_cases(evaluate_tables(project, rng, lambda: generate_columns(rng)))


def test_max_half_width_applies_to_mean_half_width(project, rng):
    def generate_columns():
        std = np.where(rng.uniform(size=ROW_COUNT) < 0.45, 20.0, 1.0)
        return {"y": std * sample_noise(rng), "y_pred": np.zeros(ROW_COUNT), "y_std": std}

    outputs = {"y": {"score": "normalized", "max_half_width": 2}}
    assert get_rejecting_cases(
        evaluate_tables(project, rng, generate_columns, outputs=outputs)
    ) == ["width[y]"]
