import pytest


@pytest.fixture
def table_path(tmp_path, monkeypatch):
    """A path in the working directory, which error messages show as `table`."""
    monkeypatch.chdir(tmp_path)
    return tmp_path / "table"
