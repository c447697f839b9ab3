"""The repeated-looks benchmark on one spec: it detects a broken method but measures none."""

import pytest

from benchmarks import looks


@pytest.mark.parametrize("scenario", looks.SCENARIOS, ids=lambda scenario: scenario.name)
def test_sequential_false_certification_rate_is_bounded(scenario):
    # At a true rate of 0.05, 10 outputs exceed this limit with probability 0.001.
    assert looks.measure_certification_rate(scenario, spec_count=1) <= 0.3
