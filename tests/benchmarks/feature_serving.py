"""The time of each way to serve a record, as a multiple of an equivalent NumPy expression.

Run: python tests/benchmarks/feature_serving.py DIRECTORY [--rows REGEX] [--sizes SIZE...] [--cpu]
"""

import json
import sys
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import peers, workloads
from benchmarks.feature_projects import (
    FEATURES,
    MEAN_POINT_COUNT,
    build_keys,
    build_output_keys,
    create_project,
)
from benchmarks.timing import Benchmark
from pytest_conformal import load_record
from support import MODEL_SHA256

# The number of predictions, points or drawn values in one call.
VALUE_COUNTS = {"small": 1, "large": 10**6, "tenfold": 10**7}
_THRESHOLD, _BIN_THRESHOLDS = 0.5, np.array([0.4, 0.5, 0.6])
_STATE_COUNT = 100


def compute_bounds(center, half_width=_THRESHOLD):
    return center - half_width, center + half_width


class Requests:
    """Each `prepare_*` method takes a record, and returns its call and the NumPy baseline."""

    def __init__(self, value_count):
        self.rng = np.random.default_rng(0)
        self.x, self.predictions = self.rng.uniform(0.1, 0.9, (2, value_count))
        self.inputs = {"x": self.x}

    @cached_property
    def samples(self):
        sizes = self.rng.integers(15, 26, max(1, len(self.x) // MEAN_POINT_COUNT))
        return np.split(np.resize(self.predictions, sizes.sum()), np.cumsum(sizes)[:-1])

    def compute_supported_mask(self):
        return (self.x >= 0) & (self.x <= 0.8)

    def prepare_interval(self, record, **arguments):
        serve = partial(record.interval, record.outputs[0], self.predictions, **arguments)
        return serve, partial(compute_bounds, self.predictions)

    def prepare_extrapolation(self, record):
        return self.prepare_interval(record, inputs=self.inputs, extrapolate=True)

    def prepare_masked(self, record):
        def compute_masked_bounds():
            mask = self.compute_supported_mask()
            return [np.where(mask, bound, np.nan) for bound in compute_bounds(self.predictions)]

        return self.prepare_interval(record, inputs=self.inputs)[0], compute_masked_bounds

    def prepare_support(self, record):
        return partial(record.is_supported, self.inputs), self.compute_supported_mask

    def prepare_transformed(self, record, transform, invert):
        serve, _ = self.prepare_interval(record)
        return serve, lambda: list(map(invert, compute_bounds(transform(self.predictions))))

    def prepare_normalized(self, record):
        serve, _ = self.prepare_interval(record, std=self.x)
        return serve, lambda: compute_bounds(self.predictions, _THRESHOLD * self.x)

    def prepare_learned(self, record):
        """The baseline's scale is log-linear, where the record's has 200 radial basis functions."""
        serve, _ = self.prepare_interval(record, inputs=self.inputs)
        return serve, lambda: compute_bounds(
            self.predictions, np.exp(0.1 * self.x + 0.2 * self.predictions)
        )

    def prepare_quantile(self, record):
        lower, upper = compute_bounds(self.predictions, 0.02)

        def compute_uncrossed_bounds():
            midpoint = (lower + upper) / 2
            return np.minimum(lower + 0.01, midpoint), np.maximum(upper - 0.01, midpoint)

        return self.prepare_interval(record, lower=lower, upper=upper)[0], compute_uncrossed_bounds

    def prepare_binned(self, record):
        serve, _ = self.prepare_interval(record, inputs=self.inputs)
        return serve, lambda: compute_bounds(
            self.predictions, _BIN_THRESHOLDS[np.digitize(self.x, [0.3, 0.7])]
        )

    def prepare_sample_list(self, record):
        samples = self.samples
        return partial(record.interval, "u", samples), lambda: list(map(compute_bounds, samples))

    def prepare_padded_samples(self, record):
        padded = np.full((len(self.samples), 25), np.nan)
        sizes = np.array(list(map(len, self.samples)))
        padded[np.arange(25) < sizes[:, None]] = np.concat(self.samples)
        return partial(record.interval, "u", padded), partial(compute_bounds, padded)

    def prepare_draws(self, record, held=False, adds_errors=True):
        """The baseline draws independent errors, whatever `held` is."""
        states, errors = self.predictions[:_STATE_COUNT], self.rng.normal(size=10_000)
        count = len(self.predictions) // len(states)
        options = {"held": held, "coordinates": {"x": states} if held == "run" else None}
        draw_indices = partial(self.rng.integers, len(errors), size=(count, len(states)))
        if not adds_errors:
            return partial(record.draws, count, len(states), **options), draw_indices
        serve = partial(record.sample, {"y": states}, count, **options)
        return serve, lambda: states + errors[draw_indices()]


_PLAIN, _COORDINATES = build_keys(), FEATURES["coordinates"]
_POSITIVE_ROWS = {"where": {"x": {"min": 0.08}}}
_MESHES = FEATURES["variable_size, cover: cells"]
_SHOT_COORDINATES = build_keys({"group": "shot", "coordinates": ["x"]}, {"group": "shot"})
# These rows would take half of the benchmark's time at the full size.
_LEARNED, _LEARNED_TAILS = "learned, 1/10 of the size", "learned, tails: equal, 1/10 of the size"
# name: (spec keys, method of `Requests`)
ROWS = {
    "domain: none": (FEATURES["domain: none"], Requests.prepare_interval),
    "tested range of predictions": (_PLAIN, Requests.prepare_interval),
    "tested range of inputs too": (_PLAIN, Requests.prepare_masked),
    "extrapolate": (_PLAIN, Requests.prepare_extrapolation),
    "is_supported": (_PLAIN, Requests.prepare_support),
    "confidence": (
        FEATURES["three confidence levels"],
        partial(Requests.prepare_interval, confidence=0.68),
    ),
    "tails: equal": (FEATURES["tails: equal"], Requests.prepare_interval),
    "log": (
        build_keys(
            _POSITIVE_ROWS, _POSITIVE_ROWS | {"slices": "none"}, outputs={"y": {"transform": "log"}}
        ),
        partial(Requests.prepare_transformed, transform=np.log, invert=np.exp),
    ),
    "signed-log": (
        build_output_keys(transform="signed-log"),
        partial(
            Requests.prepare_transformed,
            transform=peers.apply_signed_log,
            invert=workloads.invert_signed_log,
        ),
    ),
    "normalized": (FEATURES["normalized"], Requests.prepare_normalized),
    "quantile": (FEATURES["quantile"], Requests.prepare_quantile),
    _LEARNED: (FEATURES["learned"], Requests.prepare_learned),
    _LEARNED_TAILS: (FEATURES["learned, tails: equal"], Requests.prepare_learned),
    "learned, constant fallback": (
        FEATURES["learned, constant fallback"],
        Requests.prepare_learned,
    ),
    "by": (FEATURES["by, bins"], Requests.prepare_binned),
    "guard": (build_keys(guard={"box": {"x": [0, 0.8]}}), Requests.prepare_masked),
    "variable_size, list": (_MESHES, Requests.prepare_sample_list),
    "variable_size, padded": (_MESHES, Requests.prepare_padded_samples),
    "sample": (_PLAIN, Requests.prepare_draws),
    "sample, coordinates": (_COORDINATES, partial(Requests.prepare_draws, held="run")),
    "draws, coordinates": (
        _COORDINATES,
        partial(Requests.prepare_draws, held="run", adds_errors=False),
    ),
    "draws, coordinates, many small groups": (
        _SHOT_COORDINATES,
        partial(Requests.prepare_draws, held="run", adds_errors=False),
    ),
}


def main():
    benchmark = Benchmark.from_arguments(__doc__)
    project, get_requests = create_project(benchmark.directory, "large"), cache(Requests)

    @cache
    def build_record(name):
        project.write_spec(**ROWS[name][0])
        return load_record(project.write_record(), MODEL_SHA256)

    def measure_row(name, size):
        value_count = max(
            1, VALUE_COUNTS[size] // (10 if name in (_LEARNED, _LEARNED_TAILS) else 1)
        )
        actions = ROWS[name][1](get_requests(value_count), build_record(name))
        return list(map(benchmark.measure_seconds, actions))

    def measure_loading(_name, size):
        """The baseline is to parse the record's JSON."""
        sized_project = create_project(benchmark.directory, size)
        sized_project.write_spec(**_COORDINATES)
        path = sized_project.write_record()
        load = partial(load_record, path, MODEL_SHA256, uncertified=True)
        actions = load, lambda: json.loads(path.read_bytes())
        return list(map(benchmark.measure_seconds, actions))

    benchmark.print_table("Serving", ROWS, measure_row)
    benchmark.print_table("Against json.loads", ["load_record"], measure_loading)


if __name__ == "__main__":
    main()
