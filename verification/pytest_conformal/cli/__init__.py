"""The `pytest-conformal` command. A command's module is imported only when it runs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from fractions import Fraction
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from pytest_conformal.errors import InputError, escape_unprintable


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack the characters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _build_parser().parse_args(arguments)
    try:
        import_module(f"pytest_conformal.cli.{options.command}").run_command(options)
        sys.stdout.flush()
    except InputError as error:
        _print_error(options.command, error)
        return 1
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _print_error(command: str, error: InputError) -> None:
    message = escape_unprintable(str(error), keep="\n")
    print(f"pytest-conformal {command}: {message}", file=sys.stderr)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pytest-conformal",
        description="Set up, size and approve the gate. To run the gate: pytest verification/",
    )
    parser.add_argument("--version", action="version", version=version("pytest-conformal"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"example:\n  pytest-conformal {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    _add_init_options(
        add_command(
            "init",
            "write a spec, and the files that run it here and in CI; overwrite nothing",
            "--model model.onnx --calibration cal.csv --test test.csv",
        )
    )
    _add_plan_options(
        add_command(
            "plan",
            "compute the number of rows or groups required to detect or demonstrate a coverage",
            "--detect 85% --cases 6",
        )
    )
    approve = add_command(
        "approve", "make the last run's certified records the baseline", "--reports build/reports"
    )
    approve.add_argument("--reviewer", metavar="NAME", help="stored with each approval")
    approve.add_argument("--reason", metavar="TEXT", help="stored with each approval")
    approve.add_argument(
        "--withdraw", nargs="+", metavar="NAME", help="delete these specs' approvals instead"
    )
    add = add_command(
        "export",
        "write one ONNX file that holds a model and its certified intervals",
        "reports/approved/m.json --model m.onnx --output served.onnx",
    ).add_argument
    add("record", type=Path, metavar="RECORD", help="a certified record")
    add("--model", type=Path, required=True, metavar="FILE", help="the record's ONNX model")
    add("--output", type=Path, required=True, metavar="FILE", help="the file to write")
    add("--confidence", type=float, metavar="C", help="one of its levels (default: the first)")
    drift = add_command(
        "drift",
        "estimate coverage on unlabelled inputs; exit 1 if it is too low, or cannot be estimated",
        "specs/model.yaml visited.csv",
    )
    drift.add_argument("spec", type=Path, metavar="SPEC")
    drift.add_argument("states", metavar="STATES", help="a table of inputs, or a pattern")
    drift.add_argument("--json", action="store_true", help="print the result as JSON")
    add = add_command(
        "select",
        "choose the rows of an unlabelled table to label, as a valid test split",
        "specs/model.yaml visited.csv --output to-label.csv",
    ).add_argument
    add("spec", type=Path, metavar="SPEC")
    add("states", metavar="STATES", help="a table of inputs, or a pattern")
    add("--output", type=Path, required=True, metavar="FILE", help="a .csv or .parquet file")
    add("--count", type=_parse_count, metavar="N", help="default: the labels that the spec needs")
    add("--group", metavar="COLUMN", help="the column of group ids (default: the spec's)")
    monitor = add_command(
        "monitor",
        "test the approved record on new labelled rows; exit 1 if its coverage has fallen",
        "specs/model.yaml labelled.csv",
    )
    monitor.add_argument("spec", type=Path, metavar="SPEC")
    monitor.add_argument(
        "table", metavar="TABLE", help="all rows since the approval, in their order of arrival"
    )
    monitor.add_argument("--json", action="store_true", help="print the result as JSON")
    for command in (approve, monitor):
        command.add_argument(
            "--reports",
            type=Path,
            metavar="DIR",
            help="the reports directory (default: the nearest reports/, here or above)",
        )
    add_command("schema", "print the JSON Schema of a spec, for editors", "> spec.schema.json")
    return parser


def _add_init_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    model = parser.add_mutually_exclusive_group(required=True).add_argument
    model("--model", help="an ONNX, joblib, LightGBM or XGBoost file, or file.py:function")
    model("--stored", metavar="HASH_OR_FILE", help="the model whose predictions are in the tables")
    add("--takes", choices=("array", "dataframe", "dict"), help="the type of a function's argument")
    for flag, help_text in (
        ("--calibration", "the table that sets the half-widths"),
        ("--test", "a held-out table, exchangeable with the calibration table"),
        ("--training", "the training table, which is only checked for overlap"),
        (
            "--data",
            "one table for all three; those options may then name values of its split column",
        ),
    ):
        add(flag, nargs="+", default=[], metavar="FILE", help=help_text)
    add("--split-column", metavar="NAME", help="of --data, with values such as train, val and test")
    for flag, kind in (("--inputs", "input"), ("--outputs", "label")):
        help_text = f"{kind} columns in the model's order (default: inferred, if unambiguous)"
        add(flag, nargs="+", default=[], metavar="COLUMN", help=help_text)
    add("--name", help="of the spec and its records (default: the model file's stem)")
    add("--group", metavar="COLUMN", help="the column of group ids, or none (default: by its name)")
    add(
        "--rows",
        nargs="+",
        default=[],
        metavar="DIMENSION",
        help="array dimensions to flatten into rows",
    )
    add(
        "--ci",
        choices=("github", "gitlab", "none"),
        help="default: that of the existing job, or github",
    )
    add(
        "--transform",
        nargs="+",
        action="extend",
        default=[],
        metavar="[OUTPUT=]KIND",
        help="identity (default), log or signed-log, for every output or for one",
    )


def _add_plan_options(parser: argparse.ArgumentParser) -> None:
    for flag, kind, default, help_text in (
        ("--detect", _parse_probability, None, "a true coverage that the gate should reject"),
        (
            "--demonstrate",
            _parse_probability,
            None,
            "a coverage that the 95%% lower bound should reach",
        ),
        ("--confidence", _parse_probability, "0.9", "as in the spec (default: 0.9)"),
        ("--false-alarm", _parse_probability, "0.01", "as in the spec (default: 0.01)"),
        (
            "--cases",
            _parse_count,
            1,
            "statistical cases in the spec: splits times outputs (default: 1)",
        ),
        ("--calibration-rows", _parse_count, None, "if fixed (default: as many as the test rows)"),
        (
            "--rows-per-run",
            _parse_count,
            None,
            "plan in runs of this many rows; needs --correlation",
        ),
        (
            "--correlation",
            _parse_correlation,
            None,
            "of the errors within a run, from 0 to below 1",
        ),
    ):
        metavar = "N" if kind is _parse_count else "FRACTION"
        parser.add_argument(flag, type=kind, default=default, metavar=metavar, help=help_text)


def _parse_probability(text: str) -> Fraction:
    if not 1e-9 <= (value := _parse_number(text)) <= 1 - 1e-9:
        raise argparse.ArgumentTypeError(f"must be between 0 and 1, as in 0.9 or 90%; got {text}")
    return value


def _parse_correlation(text: str) -> Fraction:
    if not 0 <= (value := _parse_number(text)) <= 1 - 1e-9:
        raise argparse.ArgumentTypeError(f"must be from 0 to below 1; got {text}")
    return value


def _parse_count(text: str) -> int:
    if (value := _parse_number(text)).denominator != 1 or not 1 <= value <= 10**9:
        raise argparse.ArgumentTypeError(f"must be an integer from 1 to 1e9; got {text}")
    return int(value)


def _parse_number(text: str) -> Fraction:
    from pytest_conformal.spec.values import parse_fraction

    try:
        return parse_fraction(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
