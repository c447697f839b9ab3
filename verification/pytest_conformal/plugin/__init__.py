"""The pytest plugin. Every pytest session loads it, so heavy imports wait for the first spec."""

from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_conformal.errors import escape_unprintable, format_list
from pytest_conformal.plugin.collection import GATE_MARKER, SESSION_PLUGIN_NAME, CollectionPlugin
from pytest_conformal.plugin.discovery import SPECS_INI_OPTION, get_reports_directory, iter_specs
from pytest_conformal.plugin.session import SessionPlugin, handle_early_exit
from pytest_conformal.records.locations import read_approved_spec_paths


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformal")
    group.addoption(
        "--conformal-reports",
        metavar="DIR",
        help="output directory for records and reports (default: reports/ in the rootdir)",
    )
    group.addoption(
        "--conformal-workers",
        type=int,
        metavar="N",
        help="number of threads that scan the tables (default: the usable cores)",
    )
    group.addoption(
        "--conformal-scheduler",
        metavar="ADDRESS",
        help="scan the tables on the Dask cluster with this scheduler, instead of on threads",
    )
    parser.addini(SPECS_INI_OPTION, "directories in which every YAML file is a spec", type="paths")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, object, object]:
    try:
        return (yield)
    except BaseException:
        arguments = early_config.known_args_namespace.file_or_dir or ["."]
        handle_early_exit(early_config, arguments, "A conftest.py could not be loaded.")
        raise


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    """Set the final exit status, after every hook that could have reset it."""
    try:
        exit_status = yield
    except Exception as error:
        if session_plugin := config.pluginmanager.get_plugin(SESSION_PLUGIN_NAME):
            session_plugin.invalidate_results(error)
        raise
    finally:
        session_plugin = config.pluginmanager.get_plugin(SESSION_PLUGIN_NAME)
        must_fail = session_plugin.must_fail if session_plugin else None
        has_session = config.pluginmanager.has_plugin("session")
        if has_session and not hasattr(config, "workerinput") and must_fail is None:
            reason = "The pytest session ended before it collected its specs."
            must_fail = handle_early_exit(config, config.args, reason)
    return exit_status or (pytest.ExitCode.TESTS_FAILED if must_fail else exit_status)


def pytest_configure(config: pytest.Config) -> None:
    if (thread_count := config.getoption("conformal_workers")) is not None:
        if thread_count < 1:
            raise pytest.UsageError(f"--conformal-workers is {thread_count}. Give 1 or more.")
        if config.getoption("conformal_scheduler"):
            raise pytest.UsageError(
                "--conformal-workers sets local threads, which --conformal-scheduler replaces with "
                "the cluster's workers. Remove one of them."
            )
    config.addinivalue_line("markers", f"{GATE_MARKER}: certification requires this test to pass")
    collection = CollectionPlugin(config)
    config.pluginmanager.register(collection, "conformal-collection")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(SessionPlugin(config, collection), SESSION_PLUGIN_NAME)


def add_specs(config: pytest.Config, specs: Path, whenever: Path) -> None:
    """Also collect the directory `specs` when pytest is invoked on the directory `whenever`.

    Call it from the `pytest_collection` hook of a conftest.py.

    Parameters
    ----------
    config : pytest.Config
        The session's configuration. `specs` is appended to `config.args`, unless an argument
        already includes it.
    specs : Path
        The directory that contains the specs.
    whenever : Path
        The directory that triggers the addition when it is one of pytest's arguments.

    Raises
    ------
    pytest.UsageError
        If `whenever` is an argument and `specs` contains no spec.

    Examples
    --------
    >>> def pytest_collection(session):
    ...     root = session.config.rootpath
    ...     add_specs(session.config, root / "specs", whenever=root / "verification")
    """
    requested = {(config.invocation_params.dir / argument).resolve() for argument in config.args}
    specs = specs.resolve()
    if whenever.resolve() not in requested:
        return
    if not requested & {specs, *specs.parents}:
        config.args = [*config.args, str(specs)]
    if not next(iter_specs(specs, config), None):
        hint = "Create one with `pytest-conformal init`."
        if approved_paths := read_approved_spec_paths(get_reports_directory(config)):
            hint = f"Approved but missing: {format_list(approved_paths.values())}."
        raise pytest.UsageError(escape_unprintable(f"{specs} contains no spec. {hint}"))
