"""Insertion of the gate's report into pytest-html's output: report.html, or the `--html` file."""

from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pytest

from pytest_conformal.records.results import GateSession
from pytest_conformal.report.page import PYTEST_ROWS_TOGGLE, render_body, render_head
from pytest_conformal.report.summary import format_title

MAX_PASSED_ROWS = 1_000  # pytest-html's script renders all rows at once, and again on every click
_ID_CELL_TAG = '<td class="col-testId">'


class HtmlReportPlugin:
    def __init__(self, session: pytest.Session) -> None:
        self.gate_session: GateSession | None = None  # set before pytest-html writes
        self._plugin_manager = manager = session.config.pluginmanager
        manager.register(self, "conformal-html")
        self._temporary_path: Path | None = None  # None if the user passed `--html`
        self._passed_count = 0
        # pytest-html crashes without pytest-metadata.
        is_available = manager.has_plugin("html") and manager.has_plugin("metadata")
        if is_available and not session.config.option.htmlpath:
            self._enable_pytest_html(session)

    def read_report(self) -> str | None:
        """Return the content of the temporary report, if pytest-html has written it."""
        if not (path := self._temporary_path):
            return None
        self._plugin_manager.unregister(self._writer)  # otherwise it prints the temporary path
        return path.read_text(encoding="utf-8") if path.exists() else None

    def discard_report(self) -> None:
        """After a failed write, the temporary report is truncated or has an outdated verdict."""
        if self._temporary_path:
            self._temporary_path.unlink(missing_ok=True)

    def _enable_pytest_html(self, session: pytest.Session) -> None:
        """Emulate `--html`. At startup it is not yet known whether the session has specs."""
        config, previous_plugins = session.config, self._plugin_manager.get_plugins()
        directory = TemporaryDirectory()
        config.add_cleanup(directory.cleanup)
        self._temporary_path = Path(directory.name, "report.html")
        pytest_html: Any = self._plugin_manager.get_plugin("html")
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(config.option, "htmlpath", str(self._temporary_path))
            monkeypatch.setattr(config.option, "self_contained_html", True)
            pytest_html.pytest_configure(config)
        self._writer: Any = (self._plugin_manager.get_plugins() - previous_plugins).pop()
        from pytest_metadata.plugin import metadata_key

        # pytest-html inserts metadata as markup, and a branch name is untrusted input.
        metadata = config.stash[metadata_key]
        config.stash[metadata_key] = _escape_recursively(metadata)
        self._writer.pytest_sessionstart(session)
        config.stash[metadata_key] = metadata

    @pytest.hookimpl(optionalhook=True)
    def pytest_html_report_title(self, report: Any) -> None:
        self._report_data = report

    @pytest.hookimpl(optionalhook=True, wrapper=True)
    def pytest_html_results_table_row(self, report: pytest.TestReport, cells: list[str]) -> Any:
        # pytest-html inserts the node id as markup, and an output may be named T<Tcrit.
        for index, cell in enumerate(cells):
            if cell.startswith(_ID_CELL_TAG):
                node_id = cell[len(_ID_CELL_TAG) : -len("</td>")]
                cells[index] = f"{_ID_CELL_TAG}{escape(node_id)}</td>"
        verdict = str(dict(getattr(report, "user_properties", ())).get("verdict"))
        if report.passed and verdict in ("measured", "waived") and "conformal" in vars(report):
            # pytest-html filters by the first cell, and drops a row with an unknown outcome.
            cells[0] = f'<td class="col-result" hidden>Passed</td><td>{verdict.title()}</td>'
        hook_results = yield
        if self._temporary_path and report.passed:
            self._passed_count += report.when == "call"
            if self._passed_count > MAX_PASSED_ROWS:
                cells.clear()
        return hook_results

    @pytest.hookimpl(optionalhook=True)
    def pytest_html_results_summary(self, prefix: list[str], postfix: list[str]) -> None:
        if not self.gate_session:
            return
        toggle = PYTEST_ROWS_TOGGLE if self._temporary_path else ""
        prefix.insert(0, render_head() + render_body(self.gate_session) + toggle)
        if self._temporary_path:
            self._report_data.title = format_title(self.gate_session)
        if self._passed_count > MAX_PASSED_ROWS:
            counts = f"{MAX_PASSED_ROWS:,} of {self._passed_count:,}"
            postfix.append(f"<p>Only {counts} passed tests are listed.</p>")


def _escape_recursively(value: Any) -> Any:
    if isinstance(value, dict):
        return {escape(str(key)): _escape_recursively(item) for key, item in value.items()}
    return escape(str(value))
