import numpy as np
import pytest

from support import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def dask_client():
    """Two worker processes on the loopback interface. Dask restarts one that ends."""
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **options) as local_cluster,
        Client(local_cluster, set_as_default=False) as client,
    ):
        yield client
