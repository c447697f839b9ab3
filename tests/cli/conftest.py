from dataclasses import dataclass
from unittest.mock import patch

import pytest

from pytest_conformal import cli


@dataclass(frozen=True)
class CliResult:
    exit_status: int
    stdout: str
    stderr: str
    error_code: str | None  # of the InputError that was printed


@pytest.fixture
def invoke_cli(project, monkeypatch, capsys):
    """Run pytest-conformal in the project's directory, without the cost of a subprocess."""
    monkeypatch.chdir(project.root)

    def invoke_main(*arguments):
        with patch.object(cli, "_print_error", wraps=cli._print_error) as print_error:
            try:
                exit_status = cli.main(list(map(str, arguments)))
            except SystemExit as system_exit:
                exit_status = system_exit.code
        error_code = print_error.call_args.args[1].code if print_error.called else None
        return CliResult(exit_status, *capsys.readouterr(), error_code)

    return invoke_main
