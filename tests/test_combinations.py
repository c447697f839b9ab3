"""For random combinations of spec keys, a valid model is certified and served as it was counted."""

import numpy as np
import pytest

from pytest_conformal import certify
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.codec import decode_message, encode_message
from random_specs import RandomSpec


@pytest.mark.parametrize("seed", range(16))
def test_served_intervals_reproduce_covered_count(seed):
    generator = RandomSpec(seed)
    spec = generator.build_spec()
    certificate = decode_message(encode_message(certify(spec)), Certificate)  # as from a worker
    table = spec["splits"]["test"]["data"]
    intervals = certificate.record.intervals(generator.predict(table), inputs=table)
    expected = {case.output: metrics.covered_count for case, metrics in certificate.coverage_cases}
    for name, (lower, upper) in intervals.items():
        covered_mask = ((lower <= table[name]) & (table[name] <= upper)).reshape(len(lower), -1)
        if cover := generator.outputs[name].get("cover", "whole" if generator.is_joint else None):
            cell_count = np.isfinite(table[name][0]).sum()
            covered_mask = covered_mask.sum(axis=1) >= cell_count * (
                1 if cover == "whole" else cover
            )
        assert covered_mask.sum() == expected[name]
