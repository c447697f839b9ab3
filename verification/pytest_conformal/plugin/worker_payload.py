"""Previous records for xdist workers, which may share no file system with the controller."""

from dataclasses import dataclass, field
from pathlib import Path

import pytest

from pytest_conformal.baseline import HistorySource
from pytest_conformal.errors import InputError
from pytest_conformal.plugin.discovery import WORKER_KEY, get_reports_directory
from pytest_conformal.records.codec import decode_message, encode_message
from pytest_conformal.records.schema import History
from pytest_conformal.records.store import RecordStore

_HISTORY_SOURCE_KEY = pytest.StashKey[HistorySource]()


@dataclass(frozen=True)
class WorkerPayload:
    """A HistorySource with a snapshot of the controller's RecordStore, by spec name."""

    approved_spec_paths: dict[str, str] = field(default_factory=dict)
    histories: dict[str, History] = field(default_factory=dict)
    errors: dict[str, tuple[str, str]] = field(default_factory=dict)  # (message, code)

    def read_history(self, name: str) -> History:
        if name in self.errors:
            message, code = self.errors[name]
            raise InputError(message, code=code)
        return self.histories.get(name, History())


def encode_worker_payload(reports_directory: Path) -> str:
    store = RecordStore(reports_directory)
    histories, errors = {}, {}
    for name in store.list_spec_names():
        try:
            histories[name] = store.read_history(name)
        except InputError as error:
            errors[name] = str(error), error.code
    return encode_message(WorkerPayload(store.approved_spec_paths, histories, errors))


def get_history_source(config: pytest.Config) -> HistorySource:
    """Return the controller's payload on a worker, and the reports directory elsewhere."""
    if _HISTORY_SOURCE_KEY not in config.stash:
        source: HistorySource
        if (message := getattr(config, "workerinput", {}).get(WORKER_KEY)) is None:
            source = RecordStore(get_reports_directory(config))
        else:
            source = decode_message(message, WorkerPayload) if message else WorkerPayload()
        config.stash[_HISTORY_SOURCE_KEY] = source
    return config.stash[_HISTORY_SOURCE_KEY]
