import pytest

pytest.register_assert_rewrite("hints.scenarios")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    from hints.scenarios import Workspace

    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    return Workspace()
