"""pytest nodes: a spec is a file, and each of its cases is an item."""

import json
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_conformal.api import Pipeline
from pytest_conformal.baseline import resolve_history
from pytest_conformal.errors import InputError, escape_unprintable, truncate_text
from pytest_conformal.io.files import get_relative_path
from pytest_conformal.plugin.certificate_payload import encode_certificate
from pytest_conformal.plugin.collection import Declarations, DeclaredSpec
from pytest_conformal.plugin.executors import get_executor
from pytest_conformal.plugin.worker_payload import get_history_source
from pytest_conformal.records.cases import REJECTING_VERDICTS, CaseResult
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.codec import sanitize_json
from pytest_conformal.spec.loading import SpecFile, load_spec


class CaseFailure(Exception):
    """A rejecting verdict. It is reported as one message, without a traceback."""


class SpecNode(pytest.File):
    def __init__(self, *, declarations: Declarations, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._declared_specs = declarations.specs
        self._pipeline: Pipeline | None = None
        self._results: dict[str, CaseResult] | None = None  # by case name, after the pipeline ran
        self._unreported_errors: list[CaseResult] = []  # whose items are deselected

    def collect(self) -> Iterator[CaseItem]:
        root_directory = self.config.rootpath
        path, name = get_relative_path(self.path, root_directory), self.path.stem
        try:
            source = load_spec(self.path)
            self._validate_unique_name(source)
            name = source.spec.name
            history = resolve_history(source, get_history_source(self.config), root_directory)
            self._pipeline = Pipeline(source, history, path)
            case_lines = {case.name: source.get_line(case.key) for case in self._pipeline.cases}
        except InputError as error:
            # Report one failing case, because a collection error would stop every other spec.
            self._load_error, case_lines = error, {"spec": 1}
        renamed_from = self._pipeline.renamed_from if self._pipeline else None
        case_ids = [f"{path}::{case_name}" for case_name in case_lines]
        self._declared_spec = DeclaredSpec(name, path, case_ids, renamed_from)
        self._declared_specs[self.nodeid] = self._declared_spec
        for case_id, (case_name, line) in zip(case_ids, case_lines.items(), strict=True):
            yield CaseItem.from_parent(
                self,
                name=escape_unprintable(case_name),
                # Without an explicit nodeid, the brackets in the name break --lf.
                nodeid=escape_unprintable(case_id),
                spec_node=self,
                case_name=case_name,
                line=line,
            )

    def get_result(self, item: CaseItem) -> CaseResult | None:
        """Run the whole pipeline on the first call. Return None if an error blocked `item`."""
        if self._results is None:
            name, path, case_ids, _ = self._declared_spec
            try:
                self._store_certificate(self._run_pipeline(), item)
            except BaseException as cause:
                message = f"internal error in pytest-conformal: {cause!r}"
                error = InputError(message, code="internal-error")
                self._store_certificate(Certificate.from_error(name, path, case_ids, error), item)
                raise
        assert self._results
        if result := self._results.get(item.case_name):
            return result
        return self._unreported_errors.pop(0) if self._unreported_errors else None

    def _run_pipeline(self) -> Certificate:
        name, path, case_ids, _ = self._declared_spec
        if not self._pipeline:
            return Certificate.from_error(name, path, case_ids, self._load_error)
        try:
            executor = get_executor(self.config)
        except InputError as error:
            return Certificate.from_error(name, path, case_ids, error)
        return self._pipeline.run(executor)

    def _store_certificate(self, certificate: Certificate, item: CaseItem) -> None:
        item.conformal_payload = encode_certificate(certificate, self.config)
        self._results = {case.name: case for case in certificate.cases}
        if errors := [case for case in certificate.cases if case.verdict == "error"]:
            selected_ids = {selected_item.nodeid for selected_item in self.session.items}
            self._unreported_errors = [
                case for case in errors if escape_unprintable(case.id) not in selected_ids
            ]

    def _validate_unique_name(self, source: SpecFile) -> None:
        name = source.spec.name
        for node_id, other in self._declared_specs.items():
            # A case-insensitive file system would store both specs' records in one directory.
            if other and node_id != self.nodeid and other.name.casefold() == name.casefold():
                problem = f"'{name}' is already used by {node_id}. Give each spec a unique `name`."
                raise source.make_error(problem, "name", code="spec-duplicate-name")


class CaseItem(pytest.Item):
    def __init__(self, *, spec_node: SpecNode, case_name: str, line: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._spec_node, self.case_name, self._line = spec_node, case_name, line

    def runtest(self) -> None:
        self.conformal_payload = ""  # marks the test report as called, even without a certificate
        if not (result := self._spec_node.get_result(self)):
            pytest.skip("blocked by an error in the same spec")
        # pytest writes `user_properties` to the JUnit XML.
        properties = {"verdict": result.verdict, "code": result.code, "message": result.message}
        self.user_properties += [
            (key, value if isinstance(value, str) else json.dumps(value))
            for key, value in (properties | sanitize_json(result.figures)).items()
            if value is not None
        ]
        if result.verdict in REJECTING_VERDICTS:
            # An error's message already starts with its location.
            prefix = "" if result.verdict == "error" else f"{self._spec_node.nodeid}:{self._line}: "
            prefix += "inconclusive: " if result.verdict == "inconclusive" else ""
            raise CaseFailure(escape_unprintable(prefix + result.message, keep="\n"))

    def add_report_section(self, when: str, key: str, content: str) -> None:
        """pytest passes the model's captured output here."""
        super().add_report_section(when, key, truncate_text(content))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, CaseFailure):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[str, int, str]:
        return escape_unprintable(str(self.path)), self._line - 1, self.name
