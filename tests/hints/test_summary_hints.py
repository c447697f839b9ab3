"""Applying the hint of a rejection must result in a certified spec."""

import re

import numpy as np
import pytest
import yaml

from pytest_conformal import certify
from pytest_conformal.report.summary import get_rejection_reasons
from report.scenarios import make_splits, run_pipeline
from support import MODEL_SHA256, generate_stored_columns

INPUTS = ["a", "b", "c"]


def compute_true_outputs(x):
    a, b, c = x.T
    return np.stack([3 * a - 2 * b + 0.3 * c, 3 * b - 2 * a + c**2], axis=1)


def generate_table(seed, row_count=600, low=-1.0, high=1.0, noise=0.05):
    rng = np.random.default_rng(seed)
    x = rng.uniform(low, high, (row_count, 3))
    y = compute_true_outputs(x) + noise * (1.2 + x[:, :1]) ** 2 * rng.normal(size=(row_count, 2))
    return dict(zip([*INPUTS, "u", "v"], np.hstack([x, y]).T, strict=True))


def certify_variant(test_table=None, claim="exchangeable", **keys):
    spec = {"model": compute_true_outputs, "inputs": INPUTS, "outputs": ["u", "v"]}
    spec["calibration"] = {"data": generate_table(0)}
    spec["splits"] = {"test": {"data": test_table or generate_table(1), "coverage": claim}}
    return certify(spec | keys)


def get_first_reason(certificate, expected_code):
    assert certificate.verdict == "rejected"
    reason = get_rejection_reasons(certificate)[0]
    assert reason.cases[0].code == expected_code
    return reason


def test_unmodified_spec_is_certified():
    assert certify_variant().verdict == "certified"


def test_swapped_outputs_hint_names_outputs_first():
    hint = get_first_reason(certify_variant(outputs=["v", "u"]), "width-outputs-swapped").hint
    assert "`outputs`" in hint
    assert "max_half_width" not in hint
    assert "`inputs`" not in hint.partition("`outputs`")[0]


@pytest.mark.parametrize("source", ["renamed", "misnamed", "stored"])
def test_swapped_names_hint_gives_keys_that_certify(source):
    def predict(x):
        names = "vu" if source == "misnamed" else "uv"
        return dict(zip(names, compute_true_outputs(x).T, strict=True))

    def generate_stored_table(seed):
        table = generate_table(seed)
        predictions = predict(np.column_stack([table[name] for name in INPUTS]))
        return table | {"u_pred": predictions["v"], "v_pred": predictions["u"]}

    keys = {"model": {"sha256": MODEL_SHA256} if source == "stored" else predict}
    keys |= {"test_table": generate_stored_table(1)}
    keys |= {"calibration": {"data": generate_stored_table(0)}}
    if source == "renamed":
        keys["outputs"] = {"u": {"prediction": "v"}, "v": {"prediction": "u"}}
    hint = get_first_reason(certify_variant(**keys), "width-outputs-swapped").hint
    assignments = re.findall(r"`(\{.*?\})` in `outputs\.(\w+)`", hint)
    keys["outputs"] = {output: yaml.safe_load(settings) for settings, output in assignments}
    assert keys["outputs"].keys() == {"u", "v"}
    assert certify_variant(**keys).verdict == "certified"


@pytest.mark.parametrize(
    ("inputs", "code"),
    [
        (["b", "c", "a"], "width-no-skill"),
        # `compute_true_outputs` is nearly symmetric, so these resemble swapped outputs.
        (["b", "a", "c"], "width-outputs-swapped"),
        (["c", "a", "b"], "width-outputs-swapped"),
    ],
)
def test_permuted_inputs_hint_names_inputs(inputs, code):
    assert "`inputs`" in get_first_reason(certify_variant(inputs=inputs), code).hint


def test_covariate_shift_hint_suggests_recalibration():
    hint = get_first_reason(certify_variant(generate_table(1, low=0.0)), "coverage-too-low").hint
    assert hint.startswith("Calibrate")
    recalibrated = certify_variant(
        generate_table(1, low=0.0), calibration={"data": generate_table(2, low=0.0)}
    )
    assert recalibrated.verdict == "certified"


def test_covariate_shift_hint_suggests_toward():
    shifted_table, large_calibration = (
        generate_table(1, low=-0.2),
        {"data": generate_table(0, 3_000)},
    )
    assert (
        "`calibration.toward`"
        in get_first_reason(
            certify_variant(shifted_table, calibration=large_calibration), "coverage-too-low"
        ).hint
    )
    target_inputs = {name: generate_table(2, low=-0.2)[name] for name in INPUTS}
    assert (
        certify_variant(
            shifted_table, calibration=large_calibration | {"toward": {"data": target_inputs}}
        ).verdict
        == "certified"
    )


def test_measured_is_suggested_only_if_another_claim_remains():
    hard_split = {"data": generate_table(2, low=0.0), "coverage": "exchangeable"}
    assert (
        "measured"
        not in get_first_reason(
            certify_variant(splits={"hard": hard_split}), "coverage-too-low"
        ).hint
    )
    valid_splits = {"test": {"data": generate_table(1), "coverage": "exchangeable"}}
    assert (
        "`coverage: measured`"
        in get_first_reason(
            certify_variant(splits=valid_splits | {"hard": hard_split}), "coverage-too-low"
        ).hint
    )
    assert (
        certify_variant(
            splits=valid_splits | {"hard": hard_split | {"coverage": "measured"}}
        ).verdict
        == "certified"
    )


def test_band_above_confidence_hint_names_confidence():
    assert (
        "`confidence: 0.9`"
        in get_first_reason(certify_variant(claim=[0.96, 1]), "coverage-too-low").hint
    )
    assert certify_variant(claim=[0.96, 1], confidence=0.99).verdict == "certified"


def test_labels_outside_bounds_hint_names_bounds():
    assert (
        "`bounds`"
        in get_first_reason(
            certify_variant(outputs={"u": {"bounds": [-3, 3]}, "v": {}}), "coverage-too-low"
        ).hint
    )
    assert certify_variant(outputs={"u": {"bounds": [-7, 7]}, "v": {}}).verdict == "certified"


def test_undercovered_slice_hint_suggests_learned_score():
    split = {"data": generate_table(1, 2_000), "coverage": "exchangeable"}
    sliced_splits = {"test": split | {"slices": {"by": "a", "min": 0.8}}}
    assert (
        "`score: learned`"
        in get_first_reason(certify_variant(splits=sliced_splits), "slices-too-low").hint
    )
    learned_outputs = {name: {"score": "learned"} for name in "uv"}
    assert certify_variant(splits=sliced_splits, outputs=learned_outputs).verdict == "certified"


def test_overcoverage_hint_suggests_passing_claim():
    low_noise_table = generate_table(1, noise=0.02)
    suggested_claim = re.search(
        r"`coverage: (\w+)`",
        get_first_reason(certify_variant(low_noise_table), "coverage-too-high").hint,
    )[1]
    assert certify_variant(low_noise_table, suggested_claim).verdict == "certified"


def test_suggested_sample_sizes_usually_certify():
    certificate = certify_variant(
        generate_table(1, 12), calibration={"data": generate_table(0, 60)}
    )
    hint = get_first_reason(certificate, "coverage-inconclusive").hint
    calibration_size, test_size = (
        int(re.search(rf"{kind}\D+(\d+) rows", hint)[1]) for kind in ("calibration", "test")
    )
    verdicts = [
        certify_variant(
            generate_table(seed, test_size),
            calibration={"data": generate_table(100 + seed, calibration_size)},
        ).verdict
        for seed in range(20)
    ]
    assert verdicts.count("certified") >= 14


@pytest.mark.parametrize("key", ["max_widening", "waivers"])
def test_widening_hint_resolves_regression(project, key):
    project.write_valid_tables()
    project.write_spec()
    approved = run_pipeline(project)
    project.write_valid_tables(seed=1, scale=1.5)
    reason = get_first_reason(run_pipeline(project, approved=approved), "regression-widened")
    assert key.rstrip("s") in reason.hint
    waiver = {"case": reason.cases[0].name, "model": MODEL_SHA256[:12], "reason": "Noisier labels."}
    project.write_spec(**{key: {"max_widening": 0.7, "waivers": [waiver]}[key]})
    assert run_pipeline(project, approved=approved).verdict == "certified"


def test_leakage_is_reported_before_coverage_failure(project):
    rng = np.random.default_rng(0)
    calibration, independent = (
        generate_stored_columns(rng, 600),
        generate_stored_columns(rng, 600, scale=3.0),
    )
    project.write_table("cal.csv", calibration)
    project.write_table(
        "test.csv",
        {name: np.append(independent[name], calibration[name][:200]) for name in independent},
    )
    project.write_spec(inputs=["x"], splits=make_splits())
    first, *other_reasons = get_rejection_reasons(run_pipeline(project))
    assert first.cases[0].code == "overlap-shared-rows"
    assert first.hint
    assert [
        reason.cases[0].check for reason in other_reasons if reason.cases[0].check == "coverage"
    ]


def test_column_name_lookup_error_suggests_dataframe():
    def predict_from_frame(frame):
        return compute_true_outputs(np.c_[frame["a"], frame["b"], frame["c"]])

    assert (
        "`takes: dataframe`"
        in get_first_reason(certify_variant(model=predict_from_frame), "model-raised").message
    )
    assert (
        certify_variant(model={"python": predict_from_frame, "takes": "dataframe"}).verdict
        == "certified"
    )


def test_model_without_skill_is_not_attributed_to_units():
    def generate_offset_table(seed):
        return {"a": (columns := generate_table(seed))["a"], "u": 3 + 0.2 * columns["c"]}

    spec = {"model": lambda x: 1 + 0.3 * x, "inputs": ["a"], "outputs": ["u"]}
    spec["calibration"] = {"data": generate_offset_table(0)}
    spec["splits"] = {"test": {"data": generate_offset_table(1), "coverage": "exchangeable"}}
    reason = get_first_reason(certify(spec), "width-no-skill")
    assert "transformed" not in reason.hint


def test_band_missed_by_sampling_error_suggests_conservative():
    assert (
        "`coverage: conservative`"
        in get_first_reason(certify_variant(claim=[0.9, 1]), "coverage-too-low").hint
    )
    assert certify_variant(claim="conservative").verdict == "certified"


def test_continuous_bin_column_error_suggests_edges():
    certificate = certify_variant(calibration={"data": generate_table(0), "by": "a"})
    assert "`edges`" in get_first_reason(certificate, "calibration-too-small").message
    binned_calibration = {"data": generate_table(0), "by": {"column": "a", "edges": [0]}}
    assert certify_variant(calibration=binned_calibration).verdict == "certified"
