"""This repository's policy: `pytest verification/` is the gate, specs included."""

import pytest
from hypothesis import HealthCheck, settings

from pytest_conformal.plugin import add_specs

# The gate must be deterministic. For more examples: --hypothesis-profile=thorough
settings.register_profile(
    "gate",
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("gate"), max_examples=5_000)
settings.load_profile("gate")


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session):
    root = session.config.rootpath
    add_specs(session.config, root / "specs", whenever=root / "verification")
