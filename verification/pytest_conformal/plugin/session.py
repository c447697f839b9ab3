"""Session-level hooks: the verdict, the output files and the exit status. Not on xdist workers."""

import os
import sys
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from pytest_conformal.plugin import discovery, selection
from pytest_conformal.plugin.collection import CollectionPlugin
from pytest_conformal.progress import set_progress_stream
from pytest_conformal.records.locations import read_approved_spec_paths

if TYPE_CHECKING:
    from pytest_conformal.plugin.finalizer import SessionFinalizer


class SessionPlugin:
    def __init__(self, config: pytest.Config, collection: CollectionPlugin) -> None:
        self.must_fail: bool | None = None  # None until it is known whether the session has specs
        self._config = config
        self._collection = collection
        self._finalizer: SessionFinalizer | None = None
        self._collection_errors: list[pytest.CollectReport] = []
        self._worker_payload = ""
        if sys.stderr.isatty() and not os.environ.get("CI"):
            # pytest's capture redirects the original file descriptor while tests run.
            stream = os.fdopen(os.dup(sys.stderr.fileno()), "w", errors="replace")
            set_progress_stream(stream)
            config.add_cleanup(stream.close)
            config.add_cleanup(lambda: set_progress_stream(None))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def ensure_finalizer(self) -> SessionFinalizer | None:
        """Call this when a spec is detected. The first call invalidates the previous results."""
        if not self._finalizer and not selection.is_listing_only(self._config):
            from pytest_conformal.plugin.finalizer import SessionFinalizer

            self._finalizer = SessionFinalizer(self._session)
        return self._finalizer

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors.append(report)

    def pytest_runtest_logstart(self) -> None:
        if not self._collection_errors:
            self.must_fail = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "conformal"):
            self.ensure_finalizer()
        if self._finalizer:
            self._finalizer.tracker.record_report(report)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        # The innermost wrapper, so that the verdict is final before any summary is printed.
        declarations, missing_specs = self._collection.declarations, self._find_missing_specs()
        if declarations.specs or missing_specs:
            self.ensure_finalizer()
        if not self._finalizer:
            return (yield)
        if declarations.specs:
            self._finalizer.tracker.declarations.merge(declarations)
        gate_session = self._finalizer.build_gate_session(self._collection_errors, missing_specs)
        try:
            return (yield)  # pytest-html writes its report here
        except BaseException as error:
            self._finalizer.record_failure(gate_session, error)
            if not isinstance(error, OSError):
                raise
            return []
        finally:
            self.must_fail = self._finalizer.publish_results(gate_session)
            if self.must_fail and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def invalidate_results(self, error: BaseException) -> None:
        """For an exception that ends pytest, possibly after the results were published."""
        if self._finalizer:
            self._finalizer.invalidate_results(error)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._finalizer:
            self._finalizer.print_summary(terminalreporter)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        reports_directory = discovery.get_reports_directory(self._config)
        has_history = any((reports_directory / name).is_dir() for name in ("approved", "records"))
        if has_history and not self._worker_payload:
            from pytest_conformal.plugin.worker_payload import encode_worker_payload

            self._worker_payload = encode_worker_payload(reports_directory)
        node.workerinput[discovery.WORKER_KEY] = self._worker_payload

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if config.getoption("dist") != "load" or not discovery.contains_specs(config.args, config):
            return None
        from pytest_conformal.plugin.scheduling import SpecScheduling

        return SpecScheduling(config, log)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        paths = {node_id.partition("::")[0] for node_id in ids}
        if any(discovery.is_spec(self._config.rootpath / path, self._config) for path in paths):
            self.ensure_finalizer()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        message = getattr(node, "workeroutput", {}).get(discovery.WORKER_KEY)
        if message and (finalizer := self.ensure_finalizer()):
            finalizer.tracker.merge_worker_declarations(message)
        if error and self._finalizer:
            self._finalizer.incomplete_reasons.append("A worker crashed.")

    def _find_missing_specs(self) -> dict[str, str]:
        """Map name to path for approved specs that the arguments select but that do not exist."""
        config = self._config
        approved_paths = read_approved_spec_paths(discovery.get_reports_directory(config))
        return {
            name: path
            for name, path in approved_paths.items()
            if selection.is_requested(absolute_path := config.rootpath / path, config)
            and not selection.is_ignored(absolute_path, config)
            and not (absolute_path.is_file() and discovery.is_spec(absolute_path, config))
        }


def handle_early_exit(config: pytest.Config, arguments: Sequence[str], reason: str) -> bool:
    """If `arguments` select specs, invalidate the previous results and return True."""
    if selection.is_listing_only(config) or not discovery.contains_specs(arguments, config):
        return False
    from pytest_conformal.plugin.finalizer import invalidate_existing_results

    invalidate_existing_results(discovery.get_reports_directory(config), reason)
    return True
