"""The rate of false certification with `sequential: true`, on a table tested after every batch.

PYTHONPATH=tests python -m benchmarks.looks [--specs 20]
"""

import argparse

import numpy as np
from scipy.special import ndtri

from benchmarks import verdicts
from benchmarks.verdicts import DEFAULT_REQUIRED_COVERAGE, TRIALS_PER_SPEC, Scenario

LOOK_COUNT = 20
SCENARIOS = [
    Scenario(
        f"{LOOK_COUNT} looks at {description}",
        verdicts.ROWS_100,
        size,
        correlation,
        TRIALS_PER_SPEC,
    )
    for description, size, correlation in [
        ("1,000 rows", verdicts.ROWS_1000, 0.0),
        ("200 runs, r 1", verdicts.TableSize(1_000, 200), 1.0),
    ]
]


def force_required_coverage(rng, errors):
    """Move each error far inside or far outside any half-width, to fix the true coverage."""
    return errors * 1e-3 + 1e3 * (errors > ndtri(DEFAULT_REQUIRED_COVERAGE))


def iter_growing_tables(table):
    """Yield prefixes of the table's section of the spec, each with whole groups."""
    columns = table["data"]
    unit_ids = columns.get("run", np.arange(len(columns["x"])))
    for look in range(1, LOOK_COUNT + 1):
        mask = unit_ids < (unit_ids.max() + 1) * look / LOOK_COUNT
        yield table | {"data": {name: values[mask] for name, values in columns.items()}}


def measure_certification_rate(scenario, spec_count):
    """Return the fraction of outputs whose lower bound passes at any look."""
    rng, certified_count = scenario.make_rng(), 0
    claim = {
        "coverage": [DEFAULT_REQUIRED_COVERAGE, 1],
        "slices": "none",
        "sequential": True,
    }
    for _ in range(spec_count):
        calibration = scenario.generate_table(rng, scenario.calibration_size)
        test = scenario.generate_table(rng, scenario.test_size, force_required_coverage)
        certified_count += len(
            {
                case.output
                for table in iter_growing_tables(test)
                for case in scenario.run_checks(calibration, {"test": table | claim})
                if (case.check, case.verdict) == ("coverage", "pass")
            }
        )
    return certified_count / spec_count / TRIALS_PER_SPEC


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--specs", type=int, default=20, help="number of specs per scenario")
    spec_count = parser.parse_args().specs
    verdicts.print_header("Certified at any look", ["At the level"])
    for scenario in SCENARIOS:
        verdicts.print_row(scenario.name, [measure_certification_rate(scenario, spec_count)])


if __name__ == "__main__":
    main()
