"""The executor that a session's options select. A session connects to a scheduler only once."""

import pytest

from pytest_conformal.errors import InputError
from pytest_conformal.io.extras import require_extra
from pytest_conformal.scan.executors import ScanExecutor, ThreadExecutor

_CONNECTION_KEY = pytest.StashKey[ScanExecutor | InputError]()


def get_executor(config: pytest.Config) -> ScanExecutor:
    if not (address := config.getoption("conformal_scheduler")):
        return ThreadExecutor(config.getoption("conformal_workers"))
    if _CONNECTION_KEY not in config.stash:
        try:
            require_extra("dask", "--conformal-scheduler")
            from pytest_conformal.scan.cluster import ClusterExecutor, connect_to_scheduler

            client = connect_to_scheduler(address)
            config.add_cleanup(client.close)
            config.stash[_CONNECTION_KEY] = ClusterExecutor(client)
        except InputError as error:
            config.stash[_CONNECTION_KEY] = error
    if isinstance(connection := config.stash[_CONNECTION_KEY], InputError):
        raise connection
    return connection
