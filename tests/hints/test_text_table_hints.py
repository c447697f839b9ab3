"""The hints for a table's path, and for a text file that cannot be parsed."""

import gzip
import pickle

import numpy as np
import pyarrow as pa

from hints.scenarios import (
    STORED,
    Scenario,
    assert_fix_succeeds,
    generate_columns,
    make_tables,
    make_test,
    make_test_file,
    parametrize_fixes,
)

COLUMNS = generate_columns(1)
HEADER, *ROWS = [
    "x,y",
    *(f"{x:.6f},{y:.6f}" for x, y in zip(COLUMNS["x"], COLUMNS["y"], strict=True)),
]
TEXT = "\n".join([HEADER, *ROWS, ""])
DATA = "splits.test.data"


def write_lines(*lines, name="test.csv"):
    return make_test_file(name, "\n".join([*lines, ""]))


def insert_line(line):
    return write_lines(HEADER, *ROWS[:200], line, *ROWS[200:])


def insert_label(text):
    return insert_line(f"0.500000,{text}")


def add_column(name, value, last_value):
    rows = (f"{row},{value}" for row in ROWS[:-1])
    return write_lines(f"{HEADER},{name}", *rows, f"{ROWS[-1]},{last_value}")


def use_decimal_commas(delimiter, *extra_lines):
    rows = (row.replace(",", delimiter).replace(".", ",") for row in ROWS)
    return write_lines(f"x{delimiter}y", *rows, *extra_lines)


def align_with_spaces(last_line):
    return write_lines(*(line.replace(",", "  ") for line in [HEADER, *ROWS]), last_line)


def swap_fields(line):
    return ",".join(reversed(line.split(",")))


VALID, PARQUET = write_lines(HEADER, *ROWS), make_test("parquet")
DROP_MISSING, SINCE = (
    {"splits.test.drop_missing": True},
    {"splits.test.where.day.min": "2024-01-01"},
)
SPLIT_FILES = write_lines(HEADER, *ROWS[:200]) | {DATA: ["test.csv", "b.csv"]}
SECOND_HEADER = ["# y,x", *map(swap_fields, ROWS[200:])]

SCENARIOS = [
    Scenario("file-not-found", {DATA: "tset.csv"}, {"'test.csv'": {DATA: "test.csv"}}),
    Scenario(
        "file-not-found",
        make_test_file("../b.csv", TEXT) | {DATA: "b.csv"},
        {"write ../b.csv": {DATA: "../b.csv"}},
    ),
    Scenario(
        "file-not-found",
        {"./data/b.csv": TEXT, DATA: "project/data/b.csv"},
        {"relative to the spec": {DATA: "data/b.csv"}},
    ),
    Scenario(
        "file-no-match", {DATA: "project/test*.csv"}, {"relative to the spec": {DATA: "test*.csv"}}
    ),
    Scenario(
        "file-is-directory",
        {"./data/test/b.csv": TEXT, DATA: "data/test"},
        {"a file": {DATA: "data/test/b.csv"}, "/*.csv": {DATA: "data/test/*.csv"}},
    ),
    Scenario(
        "file-duplicate",
        {DATA: ["test.csv", "test*.csv"]},
        {"each file once": {DATA: ["test*.csv"]}},
    ),
    Scenario(
        "file-unreadable",
        make_test_file("test.csv.gz", gzip.compress(TEXT.encode())[:-99]),
        {"copy it again": make_test_file("test.csv.gz", gzip.compress(TEXT.encode()))},
    ),
    Scenario("file-empty", {"./test.csv": ""}, {"Write it again": VALID}),
    Scenario("table-no-rows", write_lines(HEADER), {"Write it again": VALID}),
    Scenario(
        "table-unsupported-format",
        make_test_file("test.pkl", pickle.dumps(COLUMNS)),
        {"Parquet": PARQUET, "CSV": VALID},
    ),
    Scenario(
        "table-unsupported-format",
        make_test_file("test.npy", lambda path: np.save(path, COLUMNS["y"])),
        {"numpy.savez": make_test("npz")},
    ),
    Scenario(
        "table-unsupported-format",
        make_test_file("test.csv.zst", pa.compress(TEXT.encode(), "zstd", asbytes=True)),
        {
            "Decompress it": VALID,
            "gzip": make_test_file("test.csv.gz", gzip.compress(TEXT.encode())),
        },
    ),
    Scenario("table-binary-data", insert_label("2\0"), {"as CSV": VALID, "Parquet": PARQUET}),
    Scenario(
        "table-invalid-encoding",
        {"./test.csv": f"# Débit\n{TEXT}".encode("latin-1")},
        {"CSV UTF-8": {"./test.csv": f"# Débit\n{TEXT}".encode("utf-8-sig")}, "Parquet": PARQUET},
    ),
    Scenario(
        "table-line-too-long",
        {"./test.csv": lambda path: path.write_text(TEXT + "1," * 2**24)},
        {"one row per line": VALID},
    ),
    Scenario(
        "table-missing-header",
        write_lines(*ROWS),
        {
            "`header=` in numpy.savetxt": {
                "./test.csv": lambda path: np.savetxt(
                    path, np.c_[COLUMNS["x"], COLUMNS["y"]], header="x y"
                )
            }
        },
    ),
    Scenario(
        "table-row-before-header",
        write_lines("0.5,25", HEADER, *ROWS),
        {
            "Move the header": write_lines(HEADER, "0.5,25", *ROWS),
            "'# '": write_lines("# 0.5,25", HEADER, *ROWS),
        },
    ),
    Scenario(
        "table-ambiguous-comment",
        insert_line("#0.5,25"),
        {"a space after '#'": insert_line("# 0.5,25"), "remove '#'": insert_line("0.5,25")},
    ),
    Scenario(
        "table-conflicting-header",
        write_lines(HEADER, *ROWS[:200], *SECOND_HEADER),
        {"Split the file": write_lines(*SECOND_HEADER, name="b.csv") | SPLIT_FILES},
    ),
    Scenario("table-conflicting-header", insert_line("# y,x"), {"delete the line": VALID}),
    Scenario(
        "table-invalid-quoting",
        insert_label('"25'),
        {"Close its quotation mark": insert_label('"25"')},
    ),
    Scenario(
        "table-invalid-quoting",
        add_column("note", "a", '"a "b" c"'),
        {"double any quotation mark": add_column("note", "a", '"a ""b"" c"')},
    ),
    Scenario("table-field-count", insert_line("second run"), {"'# '": insert_line("# second run")}),
    Scenario(
        "table-field-count",
        align_with_spaces("0.5") | DROP_MISSING,
        {"write nan": align_with_spaces("0.5  nan")},
    ),
    Scenario(
        "table-field-count",
        add_column("note", "a", "a,b"),
        {"quote fields": add_column("note", "a", '"a,b"')},
    ),
    Scenario(
        "table-field-count",
        write_lines(HEADER, *(f"1,{row}" for row in ROWS)),
        {"Name every column": write_lines(f"id,{HEADER}", *(f"1,{row}" for row in ROWS))},
    ),
    Scenario(
        "table-field-count",
        use_decimal_commas(","),
        {"';' as the delimiter": use_decimal_commas(";")},
    ),
    Scenario(
        "table-truncated",
        {"./test.csv": TEXT[:-5]},
        {"write it again": VALID, "a final newline": {"./test.csv": f"{TEXT[:-5]}\n"}},
    ),
    Scenario(
        "table-invalid-number", insert_label('"25,5"'), {"a decimal point": insert_label("25.5")}
    ),
    Scenario(
        "table-invalid-number",
        use_decimal_commas(";", "0,5;1.025,5"),
        {"no thousands separator": use_decimal_commas(";", "0,5;1025,5")},
    ),
    Scenario(
        "table-invalid-number", insert_label("*****"), {"a wider field": insert_label("    25.0")}
    ),
    Scenario(
        "table-invalid-number",
        insert_line(HEADER),
        {
            "Delete the repeated header": VALID,
            "files separately": write_lines(HEADER, *ROWS[200:], name="b.csv") | SPLIT_FILES,
        },
    ),
    Scenario(
        "table-invalid-number",
        insert_label("failed") | DROP_MISSING,
        {"Correct it": insert_label("25"), "leave it empty": insert_label("")},
    ),
    Scenario(
        "table-invalid-number",
        write_lines(HEADER, "m,kg", *ROWS),
        {"'# '": write_lines(HEADER, "# m,kg", *ROWS)},
    ),
    Scenario(
        "table-invalid-number",
        STORED | make_tables(kind="a") | {"inputs": ["x", "kind"]},
        {"`type: category`": {"inputs.kind.type": "category"}},
    ),
    Scenario(
        "table-invalid-number",
        add_column("day", "31/01/2024", "31/01/2024") | SINCE,
        {"2024-01-31": add_column("day", "2024-01-31", "2024-01-31")},
    ),
    Scenario(
        "table-invalid-time",
        add_column("day", "2024-01-31", "45322") | SINCE,
        {"one type": add_column("day", "2024-01-31", "2024-01-31")},
    ),
    Scenario(
        "table-missing-column",
        make_tables(y=None, y_true=lambda t: t.y, y_pred=None),
        {"y_true": {"outputs": ["y_true"]}},
    ),
    Scenario(
        "table-missing-column",
        make_tables(y_pred=None) | {"inputs": ["x", "z"]},
        {"Add it": make_tables(z=1.0), "remove it from the spec": {"inputs": ["x"]}},
    ),
    Scenario(
        "table-missing-column",
        add_column("", 1, 2) | {"splits.test.where.id.min": 0},
        {"'index'": {"splits.test.where": {"index": {"min": 0}}}},
    ),
    Scenario(
        "table-missing-dimension",
        {"splits.test.rows": "time"},
        {"Remove `rows`": {"splits.test.rows": None}},
    ),
    Scenario(
        "name-ambiguous", add_column("y", 1, 2), {"Rename all but one": add_column("z", 1, 2)}
    ),
]


@parametrize_fixes(SCENARIOS)
def test_following_hint_resolves_error(workspace, scenario, hint_part):
    assert_fix_succeeds(workspace, scenario, hint_part)
