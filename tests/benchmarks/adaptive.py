"""`score: learned`, `toward` and `drift`: interval scores against other libraries, coverage, cost.

Run: python tests/benchmarks/adaptive.py scores|small|bias|promises|cost [TRIALS]
"""

import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtr

sys.path.insert(0, str(Path(__file__).parents[1]))

from pytest_conformal import certify, cli
from pytest_conformal.serving.record import Record
from support import MODEL_SHA256, REPOSITORY, Project

FLUXES = ("Q_e", "Q_i", "Gamma_e")


def generate_shifted_table(rng, row_count, shift=0.0, log_std_slope=0.5):
    """Draw normal errors with std exp(log_std_slope * a), where input a has mean `shift`."""
    table = pd.DataFrame(rng.normal([shift, 0, 0], size=(row_count, 3)), columns=list("abc"))
    table["y_pred"] = 20 * table.b
    errors = np.exp(log_std_slope * table.a) * rng.normal(size=row_count)
    return table.assign(y=table.y_pred + errors)


def build_spec(calibration, test, score="absolute", toward=None, tails="symmetric"):
    """Return an in-memory spec on the stored predictions of y."""
    return {
        "model": {"sha256": MODEL_SHA256},
        "inputs": [name for name in calibration if name not in ("y", "y_pred")],
        "outputs": {"y": {"score": score, "tails": tails}},
        "calibration": {"data": calibration}
        | ({} if toward is None else {"toward": {"data": toward}}),
        "splits": {"test": {"data": test, "coverage": "exchangeable"}},
    }


def compute_gate_bounds(certificate, table):
    # Unlike `certificate.record`, this also serves a rejected spec.
    return Record(certificate.record_data, {}).interval("y", table.y_pred, inputs=table)


def compute_true_coverage(certificate, shift):
    table = generate_shifted_table(np.random.default_rng(0), 10_000, shift)
    half_widths = compute_gate_bounds(certificate, table)[1] - table.y_pred
    return float(np.mean(2 * ndtr(half_widths / np.exp(table.a / 2)) - 1))


def compute_interval_score(labels, lower, upper):
    """Return the mean Winkler score at alpha = 0.1."""
    return np.mean(upper - lower + 20 * np.maximum(0, np.maximum(lower - labels, labels - upper)))


def compute_mapie_bounds(calibration, test, score="residual_normalized"):
    from mapie.regression import SplitConformalRegressor
    from sklearn.linear_model import LinearRegression

    x_calibration, x_test = (table.drop(columns="y").to_numpy() for table in (calibration, test))
    # y_pred is among the features, so this estimator reproduces it.
    estimator = LinearRegression().fit(x_calibration, calibration.y_pred)
    regressor = SplitConformalRegressor(estimator, 0.9, score, prefit=True)
    regressor.conformalize(x_calibration, calibration.y)
    return regressor.predict_interval(x_test)[1][:, :, 0].T


def compute_crepes_bounds(calibration, test):
    from crepes import ConformalRegressor
    from crepes.extras import DifficultyEstimator

    x_calibration, x_test = (table.drop(columns="y").to_numpy() for table in (calibration, test))
    residuals = (calibration.y - calibration.y_pred).to_numpy()
    fit_row_count = int(0.6 * len(calibration))
    scale_model = DifficultyEstimator().fit(
        x_calibration[:fit_row_count], residuals=residuals[:fit_row_count], scaler=True
    )
    regressor = ConformalRegressor().fit(
        residuals[fit_row_count:], sigmas=scale_model.apply(x_calibration[fit_row_count:])
    )
    return regressor.predict_int(
        test.y_pred.to_numpy(), scale_model.apply(x_test), confidence=0.9
    ).T


def compute_relative_scores(calibration, test):
    """Return the interval scores of `learned`, MAPIE and crepes, divided by that of `absolute`."""
    bounds = [
        compute_gate_bounds(certify(build_spec(calibration, test, score)), test)
        for score in ("absolute", "learned")
    ]
    bounds += [compute_mapie_bounds(calibration, test), compute_crepes_bounds(calibration, test)]
    absolute_score, *other_scores = (compute_interval_score(test.y, *pair) for pair in bounds)
    return np.array(other_scores) / absolute_score


def iter_flux_tables(frozen_input_count=0):
    """Yield [calibration, test] for each flux, in signed-log units and without the model's std.

    To bias the network, it gets the median of each of its first `frozen_input_count` inputs.
    """
    from onnxruntime import InferenceSession

    def read_table(path, flux):
        table = pd.read_csv(path)
        inputs = table.drop(columns=list(FLUXES))
        session = InferenceSession(path.with_name("model.onnx"))
        values = inputs.to_numpy("float32", copy=True)
        medians = pd.read_csv(path.with_name("train.csv"))[inputs.columns].median().to_numpy()
        values[:, :frozen_input_count] = medians[:frozen_input_count]
        feeds = {session.get_inputs()[0].name: values}
        (predictions,) = session.run([flux], feeds)
        outputs = pd.DataFrame({"y": table[flux], "y_pred": predictions.astype(float)})
        return inputs.join(np.sign(outputs) * np.log1p(abs(outputs)))

    for directory in sorted((REPOSITORY / "fixtures").glob("transport-*")):
        for flux in FLUXES:
            yield [
                read_table(directory / f"{name}.csv", flux) for name in ("v1-validation", "v1-test")
            ]


def iter_model_tables(inputs, labels, trial_count, model=None):
    """Yield [calibration, test] for `model`, or a forest, trained on another third of the rows."""
    from sklearn.ensemble import ExtraTreesRegressor

    if model is None:
        model = ExtraTreesRegressor(30, min_samples_leaf=3, random_state=0)
    for seed in range(trial_count):
        permutation = np.random.default_rng(seed).permutation(len(labels))
        training_indices, *held_out_indices = np.array_split(permutation, 3)
        model.fit(inputs[training_indices], labels[training_indices])
        table = pd.DataFrame(inputs).add_prefix("x").assign(y=labels, y_pred=model.predict(inputs))
        yield [table.iloc[indices] for indices in held_out_indices]


def print_score_table(trial_count=10):
    from sklearn import datasets

    rng, digits = np.random.default_rng(0), datasets.load_digits().data
    cancer = datasets.load_breast_cancer().data
    table_pairs = {
        "the six fluxes": iter_flux_tables(),
        "Friedman 2, 1,000 rows": iter_model_tables(
            *datasets.make_friedman2(3_000, random_state=0), trial_count
        ),
        "digits, a pixel from the rest, 599 rows": iter_model_tables(
            np.delete(digits, 36, 1), digits[:, 36], trial_count
        ),
        "breast cancer, worst area from the means, 190 rows": iter_model_tables(
            cancer[:, :10], cancer[:, 23], trial_count
        ),
        "diabetes, 147 rows": iter_model_tables(
            *datasets.load_diabetes(return_X_y=True), trial_count
        ),
        "uniform errors, 1,000 rows": (
            [
                generate_shifted_table(rng, row_count, log_std_slope=0)
                for row_count in (1_000, 10_000)
            ]
            for _ in range(5 * trial_count)
        ),
    }
    print("| Data | `learned` | its worst | MAPIE | crepes |\n|---|--:|--:|--:|--:|")
    for name, pairs in table_pairs.items():
        scores = np.array([compute_relative_scores(*pair) for pair in pairs])
        learned, mapie, crepes = scores.mean(axis=0)
        cells = (
            f"{score:.2f}" if score < 10 else "over 10"
            for score in (learned, scores[:, 0].max(), mapie, crepes)
        )
        print(f"| {name} | {' | '.join(cells)} |")


def compute_gate_score(calibration, test, score, tails="symmetric"):
    """Return the interval score on all of `test`, including rows outside the tested range."""
    spec = build_spec(calibration, test, score, tails=tails) | {"domain": "none"}
    return compute_interval_score(test.y, *compute_gate_bounds(certify(spec), test))


def generate_count_table(rng, row_count):
    table = pd.DataFrame(rng.uniform(size=(row_count, 4)), columns=list("abcd"))
    means = np.exp(3 * table.a - 2)
    return table.assign(y=rng.poisson(means).astype(float), y_pred=means)


def print_small_table(trial_count=24, row_count=100):
    """None of these tables was used to tune the cross-validation."""
    from sklearn import datasets

    rng = np.random.default_rng(0)
    table_pairs = {
        "the six fluxes": [*iter_flux_tables()] * (trial_count // 6),
        "Friedman 1": iter_model_tables(
            *datasets.make_friedman1(3_000, noise=1, random_state=0), trial_count
        ),
        "diabetes": iter_model_tables(*datasets.load_diabetes(return_X_y=True), trial_count),
        "Poisson counts": (
            [generate_count_table(rng, 1_000) for _ in range(2)] for _ in range(trial_count)
        ),
    }
    print(
        "| Data | `learned` | its worst | with `tails: equal` | its worst |\n|---"
        + "|--:" * 4
        + "|"
    )
    for name, pairs in table_pairs.items():
        ratios = []
        for table, test in pairs:
            tables = table.sample(row_count, random_state=rng), test
            scores = [
                compute_gate_score(*tables, "learned", tails) for tails in ("symmetric", "equal")
            ]
            ratios.append(np.array(scores) / compute_gate_score(*tables, "absolute"))
        cells = np.column_stack([np.mean(ratios, axis=0), np.max(ratios, axis=0)]).ravel()
        print(f"| {name} | {' | '.join(f'{cell:.2f}' for cell in cells)} |", flush=True)


def iter_mapie_bias_bounds(calibration, test):
    """Yield the bounds of the residual-normalized, asymmetric and quantile methods."""
    from mapie.conformity_scores import AbsoluteConformityScore
    from mapie.regression import ConformalizedQuantileRegressor
    from sklearn.ensemble import GradientBoostingRegressor

    yield compute_mapie_bounds(calibration, test)
    yield compute_mapie_bounds(calibration, test, AbsoluteConformityScore(sym=False))
    x_calibration, x_test = (table.drop(columns="y").to_numpy() for table in (calibration, test))
    residuals, count = (calibration.y - calibration.y_pred).to_numpy(), int(0.6 * len(calibration))
    estimator = GradientBoostingRegressor(loss="quantile", random_state=0)
    regressor = ConformalizedQuantileRegressor(estimator, 0.9)
    regressor.fit(x_calibration[:count], residuals[:count])
    regressor.conformalize(x_calibration[count:], residuals[count:])
    yield test.y_pred.to_numpy() + regressor.predict_interval(x_test)[1][:, :, 0].T


def iter_crepes_bias_bounds(calibration, test):
    """Yield the bounds of the normalized regressor, and of predictive systems by prediction."""
    from crepes import ConformalPredictiveSystem

    yield compute_crepes_bounds(calibration, test)
    residuals, predictions = (calibration.y - calibration.y_pred).to_numpy(), test.y_pred.to_numpy()
    for bin_count in (1, 5):
        edges = np.quantile(calibration.y_pred, np.arange(1, bin_count) / bin_count)
        system = ConformalPredictiveSystem().fit(
            residuals, bins=np.searchsorted(edges, calibration.y_pred)
        )
        yield system.predict_int(
            predictions, bins=np.searchsorted(edges, predictions), confidence=0.9
        ).T


def iter_linear_tables(inputs, labels, trial_count):
    """Yield [calibration, test] for a linear model, which underfits."""
    from sklearn.linear_model import LinearRegression

    return iter_model_tables(inputs, labels, trial_count, LinearRegression())


def print_bias_table(trial_count=6, row_count=400):
    """None of these tables was used to tune the location model. A library gets its best method."""
    from sklearn import datasets

    training = pd.read_csv(REPOSITORY / "fixtures/transport-iter/train.csv")
    table_pairs = {
        "the six fluxes, with three inputs of the network frozen": iter_flux_tables(3),
        "ITER's `Q_i`, linear model": iter_linear_tables(
            training.drop(columns=list(FLUXES)).to_numpy(),
            np.sign(training.Q_i.to_numpy()) * np.log1p(abs(training.Q_i.to_numpy())),
            trial_count,
        ),
        "Friedman 1, linear model": iter_linear_tables(
            *datasets.make_friedman1(3_000, noise=0.5, random_state=0), trial_count
        ),
        "Friedman 3, linear model": iter_linear_tables(
            *datasets.make_friedman3(3_000, noise=0.02, random_state=0), trial_count
        ),
        "the six fluxes, without an added bias": iter_flux_tables(),
    }
    print(
        "| Data | `learned` | `learned`, `tails: equal` | MAPIE | crepes |\n|---" + "|--:" * 4 + "|"
    )
    for name, pairs in table_pairs.items():
        ratios = [[], [], [], []]
        for table, test in pairs:
            tables = table.iloc[:row_count], test
            scores = [
                [compute_gate_score(*tables, "learned", tails)] for tails in ("symmetric", "equal")
            ]
            for iter_bounds in (iter_mapie_bias_bounds, iter_crepes_bias_bounds):
                scores.append(
                    [compute_interval_score(test.y, *pair) for pair in iter_bounds(*tables)]
                )
            absolute_score = compute_gate_score(*tables, "absolute")
            for column, method_scores in zip(ratios, scores, strict=True):
                column.append(np.array(method_scores) / absolute_score)
        cells = (f"{np.mean(column, axis=0).min():.2f}" for column in ratios)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def simulate_certifications(score, shift, is_weighted, row_count, trial_count):
    """Return the mean true coverage, and the fractions of failed and of inconclusive specs."""
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(trial_count):
        calibration, test, target = (
            generate_shifted_table(rng, row_count, mean) for mean in (0, shift, shift)
        )
        certificate = certify(build_spec(calibration, test, score, target if is_weighted else None))
        verdicts = {case.verdict for case in certificate.cases}
        is_inconclusive = "inconclusive" in verdicts
        is_failed = "fail" in verdicts and not is_inconclusive
        outcomes.append([compute_true_coverage(certificate, shift), is_failed, is_inconclusive])
    return np.mean(outcomes, axis=0)


def print_coverage_table(base_trial_count=300):
    print(
        "| Method | Shift | Rows | True coverage | Failed | Inconclusive |\n|---" + "|--:" * 5 + "|"
    )
    for method, shift, row_count, trial_count in (
        ("learned", 0, 1_000, 2 * base_trial_count),
        ("absolute", 1, 1_000, base_trial_count // 5),
        ("toward", 0, 1_000, base_trial_count),
        ("toward", 1, 1_000, base_trial_count),
        ("toward", 1, 20_000, base_trial_count // 5),
        ("toward", 6, 1_000, base_trial_count // 5),
    ):
        is_weighted = method == "toward"
        coverage, failure_rate, inconclusive_rate = simulate_certifications(
            "absolute" if is_weighted else method, shift, is_weighted, row_count, trial_count
        )
        print(
            f"| `{method}` | {shift} | {row_count:,} | {coverage:.3f} "
            f"| {failure_rate * trial_count:.0f} of {trial_count} "
            f"| {inconclusive_rate * trial_count:.0f} |",
            flush=True,
        )


def measure_cpu_seconds(directory, row_count):
    """Time `absolute`, `learned`, `toward` and `drift`, with `row_count` rows in every table."""
    rng, project = np.random.default_rng(0), Project(directory)
    calibration_path, test_path = (str(directory / f"{name}.parquet") for name in ("cal", "test"))
    for path in (calibration_path, test_path):
        generate_shifted_table(rng, row_count).to_parquet(path)
    base_keys = {
        "inputs": list("abc"),
        "calibration": {"data": calibration_path},
        "splits": {"test": {"data": test_path, "coverage": "exchangeable"}},
    }

    def run_drift(spec_path):
        cli.main(["drift", str(spec_path), test_path])

    durations = []
    for action, keys in (
        (certify, {}),
        (certify, {"outputs": {"y": {"score": "learned"}}}),
        (certify, {"calibration": {"data": calibration_path, "toward": test_path}}),
        (run_drift, {}),
    ):
        spec_path = project.write_spec(**base_keys | keys)
        start_time = time.process_time()
        action(spec_path)
        durations.append(time.process_time() - start_time)
    return durations


def print_cost_table():
    print("| Rows | `absolute` | `learned` | `toward` | `drift` |\n|--:|--:|--:|--:|--:|")
    table = generate_shifted_table(np.random.default_rng(0), 100)
    certify(build_spec(table, table, "learned", table))  # warm-up, so that no import is timed
    for row_count in (1_000, 100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
            durations = measure_cpu_seconds(Path(directory), row_count)
        print(f"| {row_count:,} | {' | '.join(f'{seconds:.2f}' for seconds in durations)} |")


COMMANDS = {
    "scores": print_score_table,
    "small": print_small_table,
    "bias": print_bias_table,
    "promises": print_coverage_table,
    "cost": print_cost_table,
}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](*map(int, sys.argv[2:]))
