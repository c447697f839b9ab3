"""Spec collection. Every declared case is registered, so that a dropped case is detected."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_conformal.errors import escape_unprintable
from pytest_conformal.plugin import discovery, selection

GATE_MARKER = "conformal_gate"
SESSION_PLUGIN_NAME = "conformal-session"


class DeclaredSpec(NamedTuple):
    name: str
    path: str
    case_ids: list[str]  # as in the certificate: control characters are not escaped
    renamed_from: str | None = None


@dataclass
class Declarations:
    """What the session must run, according to collection. Workers send it to the controller."""

    # By node id. The value is None until the spec is loaded.
    specs: dict[str, DeclaredSpec | None] = field(default_factory=dict)
    gate_test_ids: list[str] = field(default_factory=list)
    deselected_ids: set[str] = field(default_factory=set)  # only by command-line arguments

    def merge(self, other: Declarations) -> None:
        for node_id, spec in other.specs.items():
            self.specs[node_id] = spec or self.specs.get(node_id)
        self.gate_test_ids += other.gate_test_ids
        self.deselected_ids |= other.deselected_ids


class _BaseSpecNode(pytest.File):
    """A base spec, which has no cases. Collecting it lets `pytest specs/*.yaml` succeed."""

    def collect(self) -> list[pytest.Item]:
        return []


class CollectionPlugin:
    """Registered wherever tests are collected: in the main process, or in each xdist worker."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.declarations = Declarations()
        self._collected_ids: set[str] = set()
        self._spec_ids: dict[Path, str] = {}  # resolved path -> the first node id that reached it
        self._skipped_paths: list[Path] = []

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.File | None:
        if file_path.suffix.lower() not in discovery.SPEC_SUFFIXES:
            return None
        if not parent.session.isinitpath(file_path) and not (
            selection.is_requested(file_path, self.config)
            and discovery.is_spec(file_path, self.config)
        ):
            return None
        if discovery.is_base_spec(file_path):
            return _BaseSpecNode.from_parent(parent, path=file_path)
        if not (node_id := self._register_spec(file_path)):
            return None
        if session_plugin := self.config.pluginmanager.get_plugin(SESSION_PLUGIN_NAME):
            session_plugin.ensure_finalizer()
        from pytest_conformal.plugin.nodes import SpecNode

        return SpecNode.from_parent(
            parent, path=file_path, nodeid=node_id, declarations=self.declarations
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_ignore_collect(self, collection_path: Path) -> Generator[None, object, object]:
        is_ignored = yield
        norecurse_patterns = ["__pycache__", *self.config.getini("norecursedirs")]
        if is_ignored and not (
            collection_path.is_dir() and any(map(collection_path.match, norecurse_patterns))
        ):
            self._skipped_paths.append(collection_path)
        return is_ignored

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.skipped:
            self._skipped_paths.append(collector.path)
            self._register_uncollected_specs(collector.path)
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if item.get_closest_marker(GATE_MARKER):
            self.declarations.gate_test_ids.append(item.nodeid)
        if self.declarations.specs:
            self._collected_ids.add(item.nodeid)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        if selection.has_deselect_option(self.config):
            self.declarations.deselected_ids.update(item.nodeid for item in items)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        """Keep each spec's cases adjacent, even if another plugin has reordered the items."""
        yield
        if specs := self.declarations.specs:
            groups: dict[object, list[pytest.Item]] = {}
            for item in items:
                path = item.nodeid.partition("::")[0]
                groups.setdefault(path if path in specs else item, []).append(item)
            items[:] = [item for group in groups.values() for item in group]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        if not self.declarations.specs:
            return (yield)
        from pytest_conformal.exits import trap_process_exit

        with trap_process_exit():
            return (yield)

    def pytest_collection_finish(self) -> None:
        # pytest silently skips a broken symlink, or a directory named `build`.
        candidate_paths = [*self.config.getini(discovery.SPECS_INI_OPTION), *self._skipped_paths]
        # A session without specs must not incur the cost of walking its ignored directories.
        expects_specs = self.declarations.specs or selection.has_specs_argument(self.config)
        for path in candidate_paths:
            if expects_specs or path.is_file():
                self._register_uncollected_specs(path)
        if not self.declarations.specs:
            return
        for path in self._skipped_paths:
            if path.suffix == ".py" and _has_gate_tests(path):
                self._register_uncollected_gate_module(path)
        for resolved_path, node_id in self._spec_ids.items():
            if selection.is_partially_selected(resolved_path, self.config):
                spec = self.declarations.specs[node_id]
                case_ids = map(escape_unprintable, spec.case_ids) if spec else [node_id]
                self.declarations.deselected_ids.update(set(case_ids) - self._collected_ids)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "call" and "conformal_payload" in vars(item):
            vars(report)["conformal"] = vars(item).pop("conformal_payload")
        return report

    def pytest_sessionfinish(self) -> None:
        if self.declarations.specs and hasattr(self.config, "workeroutput"):
            from pytest_conformal.records.codec import encode_message

            self.config.workeroutput[discovery.WORKER_KEY] = encode_message(self.declarations)

    def _register_spec(self, spec_path: Path) -> str | None:
        """Return the spec's node id, or None if a directory symlink already gave it another."""
        node_id = discovery.format_node_id(spec_path, self.config)
        if self._spec_ids.setdefault(discovery.resolve_parent(spec_path), node_id) != node_id:
            return None
        self.declarations.specs.setdefault(node_id, None)
        return node_id

    def _register_uncollected_specs(self, path: Path) -> None:
        for spec_path in discovery.iter_specs(path, self.config):
            if not selection.is_requested(spec_path, self.config):
                continue
            node_id = self._register_spec(spec_path)
            if node_id and selection.is_ignored(spec_path, self.config):
                self.declarations.deselected_ids.add(node_id)

    def _register_uncollected_gate_module(self, path: Path) -> None:
        if selection.is_requested(path, self.config):
            node_id = discovery.format_node_id(path, self.config)
            self.declarations.gate_test_ids.append(node_id)
            if selection.is_ignored(path, self.config):
                self.declarations.deselected_ids.add(node_id)


def _has_gate_tests(module_path: Path) -> bool:
    """Search the source text, because a skipped or ignored module exposes no markers."""
    return module_path.is_file() and f"mark.{GATE_MARKER}".encode() in module_path.read_bytes()
