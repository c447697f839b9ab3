"""Failure rates of the `regression` check, for a model that is certified again on new tables."""

from pytest_conformal.api import Pipeline
from pytest_conformal.records.schema import History
from pytest_conformal.spec.loading import load_spec_from_mapping


def measure_regression_rate(scenario, error_ratio, spec_count):
    """Return the fraction of retrains that fail. Each has a different approved record."""
    rng, rejected_count = scenario.make_rng(), 0

    def run_pipeline(scale, approved=None):
        calibration = scenario.generate_table(
            rng, scenario.calibration_size, lambda rng, errors: errors * scale
        )
        test = scenario.generate_table(rng, scenario.test_size) | {"coverage": "conservative"}
        source = load_spec_from_mapping(scenario.build_spec(calibration, {"test": test}))
        return Pipeline(source, History(approved), "spec").run()

    approved = run_pipeline(1).record_data
    for _ in range(spec_count):
        certificate = run_pipeline(error_ratio, approved)
        verdicts = {case.verdict for case in certificate.cases if case.check == "regression"}
        assert verdicts in ({"pass"}, {"pass", "fail"}), certificate.cases
        rejected_count += "fail" in verdicts
        approved = (certificate if error_ratio == 1 else run_pipeline(1)).record_data
    return rejected_count / spec_count
