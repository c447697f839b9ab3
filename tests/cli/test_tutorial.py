"""Run the commands in docs/tutorial.md, and compare their output."""

import os
import re
import sys
from pathlib import Path

from cli.example_project import write_example_project
from support import REPOSITORY

TUTORIAL = (REPOSITORY / "docs/tutorial.md").read_text(encoding="utf-8")


def test_tutorial_commands_produce_approved_record(project, monkeypatch):
    write_example_project(project.root)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    steps = re.findall(r"```console\n\$ (.*)\n((?s:.*?))```", TUTORIAL)
    assert len(steps) == 3
    for command, expected_output in steps:
        result = project.run_process("sh", "-c", command)
        assert result.returncode == 0, result.stdout
        actual_output = normalize_numbers(result.stdout)
        assert all(
            line in actual_output for line in normalize_numbers(expected_output).splitlines()
        ), result.stdout
    monkeypatch.chdir(project.root)
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", TUTORIAL, re.S)[1], namespace)
    assert namespace["lower"][0] < 1 < namespace["upper"][0]


def normalize_numbers(text):
    return re.sub(r" +", " ", re.sub(r"\b[\da-f]{12}\b|\d+", "0", text))
