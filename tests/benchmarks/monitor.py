"""False alarms and detection delays of `monitor`'s test, beside MAPIE's and crepes' monitors.

PYTHONPATH=tests python -m benchmarks.monitor [--streams 500] [--peer-streams 20]
"""

import argparse

import numpy as np
from crepes.martingales import SimpleJumper, semi_online_p_values
from mapie.exchangeability_testing import RiskMonitoring

from pytest_conformal.stats.change_detection import (
    ALARM_ALPHA,
    compute_log_e_values,
    find_first_alarm,
)

CALIBRATION_SIZE, CONFORMAL_RANK, REQUIRED_COVERAGE = 1_000, 901, 0.8
# The factor of the errors of each row.
SCENARIOS = {
    "Unchanged": np.ones(10_000),
    "Halved": np.full(2_000, 0.5),
    "Doubled": np.full(2_000, 2.0),
    "Doubled after 5,000 rows": np.repeat([1.0, 2.0], [5_000, 2_000]),
}


def compute_covered_mask(calibration_scores, scores):
    return scores <= np.sort(calibration_scores)[CONFORMAL_RANK - 1]


def run_monitor(calibration_scores, scores):
    coverages = compute_covered_mask(calibration_scores, scores).astype(float)
    return find_first_alarm(compute_log_e_values(coverages, REQUIRED_COVERAGE))


def run_mapie(calibration_scores, scores):
    threshold = 1 - REQUIRED_COVERAGE
    # MAPIE spends half of `test_level` on estimating the threshold, which is given here.
    monitor = RiskMonitoring("accuracy", 2 * ALARM_ALPHA, threshold=threshold, warn=False)
    covered = compute_covered_mask(calibration_scores, scores).astype(int)
    monitor.update(np.ones_like(covered), covered)
    alarm_indices = np.flatnonzero(monitor.online_risk_lower_bound_sequence_history > threshold)
    return alarm_indices[0] if len(alarm_indices) else None


def run_crepes(calibration_scores, scores):
    p_values = semi_online_p_values(np.r_[calibration_scores, scores], seed=0)[CALIBRATION_SIZE:]
    index = SimpleJumper().apply(p_values, c=1 / ALARM_ALPHA)
    return index if index < len(scores) else None


def measure_scenario(run_test, factors, stream_count):
    """Return the fraction of streams with an alarm, or the median delay if the errors grow."""
    rng, indices = np.random.default_rng(0), []
    for _ in range(stream_count):
        calibration_scores = np.abs(rng.normal(size=CALIBRATION_SIZE))
        index = run_test(calibration_scores, factors * np.abs(rng.normal(size=len(factors))))
        indices.append(np.inf if index is None else index)
    if factors.max() <= 1:
        return f"{np.isfinite(indices).sum()} of {stream_count} alarm"
    delays = np.array(indices) + 1 - factors.argmax()
    median = np.median(delays[delays > 0])  # an earlier alarm is a false one
    return f"{median:.0f} rows" if np.isfinite(median) else "over 2,000 rows"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--peer-streams", type=int, default=20)
    args = parser.parse_args()
    print(f"| Errors | {' | '.join(SCENARIOS)} |\n|---|{'--:|' * len(SCENARIOS)}")
    for name, run_test, stream_count in (
        ("`monitor`", run_monitor, args.streams),
        ("MAPIE `RiskMonitoring`", run_mapie, args.peer_streams),
        ("crepes `SimpleJumper`", run_crepes, args.peer_streams),
    ):
        cells = (measure_scenario(run_test, scale, stream_count) for scale in SCENARIOS.values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
