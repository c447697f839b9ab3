"""Seeded random combinations of spec keys, with a valid model and exchangeable tables."""

import numpy as np


class RandomSpec:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.is_joint, self.is_grouped = self.choose(False, False, True), self.choose(False, True)
        self.shapes = {name: self.choose((), (), (4,), (2, 3)) for name in "uv"}
        self.outputs = {name: self._build_output(shape) for name, shape in self.shapes.items()}

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def _build_output(self, shape):
        options = [{"cover": "whole"}, {"cover": 0.7}] if shape else [{"by": {"prediction": [5.5]}}]
        return {
            "transform": self.choose("identity", "log", "signed-log"),
            "score": self.choose("absolute", "normalized", "quantile", "learned"),
            "tails": self.choose("symmetric", "equal", "upper", "lower"),
            "bounds": [0, 100],
        } | ({} if self.is_joint and not shape else self.choose({}, *options))

    def predict(self, inputs):
        tensors = {}
        for name, slope in (("u", inputs["a"]), ("v", 1 - inputs["a"])):
            # A narrow range, so that every transform and score covers each slice.
            tensors[name] = mean = np.multiply.outer(5 + slope, np.ones(self.shapes[name]))
            tensors[f"{name}_std"] = mean / 20
            tensors |= {f"{name}_lower": mean - 0.3, f"{name}_upper": mean}
        return tensors

    def build_table(self, first_group, row_count=900):
        rng = self.rng
        columns = {"a": rng.random(row_count), "c": rng.choice(["L", "H", "None"], row_count)}
        columns["b"] = np.where(rng.random(row_count) < 0.1, np.nan, rng.random(row_count))
        columns["ok"] = rng.random(row_count) < 0.9
        columns["batch"] = first_group + rng.integers(150, size=row_count)
        for name, shape in self.shapes.items():
            columns[name] = self.predict(columns)[name] + 0.2 * rng.normal(size=(row_count, *shape))
            if len(shape) == 2:
                columns[name][:, 0, 1] = np.nan
        return {"data": columns, "group": "batch" if self.is_grouped else "none"}

    def build_spec(self):
        calibration = self.build_table(0)
        calibration |= self.choose({}, {"by": "c"}, {"toward": self.build_table(500)})
        return {
            "model": {"python": self.predict, "takes": "dict"},
            "inputs": {"a": {}, "b": {"missing": "allow"}, "c": {"type": "category"}},
            "outputs": self.outputs,
            "joint": self.is_joint,
            "confidence": self.choose(0.9, [0.9, 0.68]),
            "calibration": calibration,
            "splits": {"test": self.build_table(1_000) | {"coverage": "exchangeable"}},
        } | self.choose(
            {},
            {"guard": {"column": "ok"}},
            {"guard": {"box": {"b": [0.05, None]}}},
            {"domain": {"a": [0, 0.95], "b": [0, 1]}, "search": {"budget": 1_000}},
        )
