"""The gate for one spec, without pytest: its stages, in order."""

import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_conformal.baseline import resolve_history
from pytest_conformal.checks.base import Case
from pytest_conformal.checks.runner import build_error_case, declare_all_cases, run_checks
from pytest_conformal.errors import InputError
from pytest_conformal.exits import trap_process_exit
from pytest_conformal.io.files import get_relative_path
from pytest_conformal.io.hashes import StrPath
from pytest_conformal.plots import build_plots
from pytest_conformal.plots.coverage_bounds import compute_coverage_upper_bounds
from pytest_conformal.plots.examples import select_example_rows
from pytest_conformal.publishing import mark_in_progress, publish_certificate
from pytest_conformal.record_builder import build_record
from pytest_conformal.record_diff import describe_changes
from pytest_conformal.records.cases import CaseResult, get_coverages
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.schema import History
from pytest_conformal.records.store import RecordStore
from pytest_conformal.report.page import DisplayedCertificate
from pytest_conformal.resources import FileManifest
from pytest_conformal.scan.executors import ScanExecutor, ThreadExecutor
from pytest_conformal.scan.tables import scan_tables
from pytest_conformal.spec.loading import SpecFile, load_spec, load_spec_from_mapping

if TYPE_CHECKING:
    from distributed import Client


def certify(
    spec: StrPath | Mapping[str, object],
    reports: StrPath | None = None,
    *,
    executor: Client | ThreadPoolExecutor | None = None,
) -> Certificate:
    """Calibrate a model's prediction intervals, and test them as a spec requires.

    Parameters
    ----------
    spec : path or mapping
        A YAML spec file, or a mapping with the same keys. In a mapping, `model` may be a fitted
        estimator or a function, and each `data` may be a data frame or a dict of arrays.
    reports : path, optional
        The reports directory. If it is given, the spec is compared with the approved record in
        it, and the report, results and record are written to it.
    executor : dask.distributed.Client or ThreadPoolExecutor, optional
        Scans the tables. The default is one thread for each usable core. The result is the same
        on every executor.

    Returns
    -------
    Certificate
        The verdict, every case, and the record that serves the intervals. A fault in a table or
        in the model is a case with the verdict ``error``.

    Raises
    ------
    InputError
        If the spec itself or `executor` is invalid, or `reports` cannot be written.

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> def make_table():
    ...     x = rng.uniform(0, 10, 1000)
    ...     return {"x": x, "y": 2 * x + rng.normal(size=1000)}
    >>> certificate = certify({
    ...     "model": lambda inputs: 2 * inputs,
    ...     "inputs": ["x"],
    ...     "outputs": ["y"],
    ...     "calibration": {"data": make_table()},
    ...     "splits": {"test": {"data": make_table(), "coverage": "exchangeable"}},
    ... })
    >>> certificate.verdict
    'certified'
    """
    scan_executor = _adapt_executor(executor)
    store = None if reports is None else RecordStore(Path(reports))
    spec_path = None if isinstance(spec, Mapping) else Path(spec)
    with mark_in_progress(store, spec_path), trap_process_exit():
        source = (
            load_spec_from_mapping(spec) if isinstance(spec, Mapping) else load_spec(Path(spec))
        )
        history = resolve_history(source, store, Path.cwd()) if store else History()
        pipeline = Pipeline(source, history, get_relative_path(source.path, Path.cwd()))
        certificate = pipeline.run(scan_executor)
    if store:
        publish_certificate(certificate, store)
    return certificate


def _adapt_executor(executor: object) -> ScanExecutor:
    if executor is None:
        return ThreadExecutor()
    if isinstance(executor, ThreadPoolExecutor):
        return ThreadExecutor(executor._max_workers, executor)
    if (distributed := sys.modules.get("distributed")) and isinstance(executor, distributed.Client):
        from pytest_conformal.scan.cluster import ClusterExecutor

        return ClusterExecutor(executor)
    raise InputError(
        f"executor has type {type(executor).__name__}. Pass a dask.distributed.Client, or a "
        "concurrent.futures.ThreadPoolExecutor.",
        code="executor-unsupported",
    )


class Pipeline:
    """Declares its cases on construction, so that pytest can collect them before `run`."""

    def __init__(self, source: SpecFile, history: History, path: str) -> None:
        """`path` is the prefix of the case ids."""
        self.source, self._history, self._path = source, history, path
        self._cases_by_check = declare_all_cases(source, history)
        self.cases = [case for cases in self._cases_by_check.values() for case in cases]
        approved_name = history.approved.name if history.approved else None
        self.renamed_from = None if approved_name == source.spec.name else approved_name

    def run(self, executor: ScanExecutor | None = None) -> Certificate:
        model_sha256 = None
        try:
            manifest = FileManifest.from_spec(self.source)
            model_sha256 = manifest.model_identity.sha256 if manifest.model_identity else None
            results = scan_tables(manifest, self._history, executor or ThreadExecutor())
            case_results = run_checks(self._cases_by_check, results, self._path)
            results.surrogate.loader.validate_accessed_files()
            manifest.raise_if_modified()
        except InputError as error:
            return self._build_certificate([self._build_spec_error(error)], model_sha256)
        certificate = self._build_certificate(case_results, results.model_sha256)
        if results.split_errors:
            return certificate
        data, approved = build_record(results, certificate), self._history.approved
        changes = tuple(describe_changes(approved, data, manifest)) if approved else ()
        return replace(
            certificate,
            record_data=data,
            plots=build_plots(results),
            examples=select_example_rows(results),
            coverage_upper_bounds=compute_coverage_upper_bounds(results),
            changes=changes,
        )

    def get_case_id(self, case: Case) -> str:
        return f"{self._path}::{case.name}"

    def _build_spec_error(self, error: InputError) -> CaseResult:
        """One fault is one case. It takes the id of the first, since no case could be run."""
        first_case = replace(self.cases[0], key=())
        result = build_error_case(first_case, error, self.source, self._path)
        return replace(result, check="spec", output=None)

    def _build_certificate(
        self, case_results: list[CaseResult], model_sha256: str | None
    ) -> Certificate:
        spec, approved = self.source.spec, self._history.approved
        evaluated_names = {result.name for result in case_results}
        blocked_cases = (case for case in self.cases if case.name not in evaluated_names)
        return DisplayedCertificate(
            name=spec.name,
            path=self._path,
            cases=tuple(case_results),
            blocked_ids=tuple(map(self.get_case_id, blocked_cases)),
            use=spec.use,
            model_sha256=model_sha256,
            approved_model_sha256=approved.model_sha256 if approved else None,
            approved_coverages=get_coverages(approved.cases) if approved else {},
            approval=self._history.approval,
            renamed_from=self.renamed_from,
        )
