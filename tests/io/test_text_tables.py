import bz2
import gzip
import lzma
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.io.table_reading import read_table

from pytest_conformal.errors import InputError
from pytest_conformal.io.names import strip_unit
from pytest_conformal.io.tables import ColumnRequest, open_table, read_column_names
from pytest_conformal.io.tables.text import table as text_table
from support import raises_code

pytestmark = pytest.mark.tables

VALID_CSV = "x,y,run\n1.5,-0.002,007\n2,30.25,b\n"
EXPECTED_COLUMNS = {"x": [1.5, 2], "y": [-0.002, 30.25], "run": ["007", "b"]}
DIALECTS = {
    "commas": VALID_CSV,
    "tabs": VALID_CSV.replace(",", "\t"),
    "pipes": VALID_CSV.replace(",", " | "),
    "semicolons": VALID_CSV.replace(",", ";"),
    "decimal commas": VALID_CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'x,y,run\n"1,5","-0,002",007\n2,"30,25",b\n',
    "aligned": "    x       y  run\n  1.5  -0.002  007 \n    2 \t 30.25    b\n",
    "aligned with tabs": "x\t\ty\trun\n1.5\t-0.002\t\t007\n2\t\t30.25\tb\n",
    "aligned and quoted": '"x" "y" "run"\n1.5 -0.002 "007"\n2 30.25 "b"\n',
    "spaces after commas": VALID_CSV.replace(",", ", "),
    "bom": "\ufeff" + VALID_CSV,
    "crlf": VALID_CSV.replace("\n", "\r\n"),
    "cr": VALID_CSV.replace("\n", "\r"),
    "no final line feed": VALID_CSV.rstrip(),
    "title": "Scan of x, y and run\nshot,52011\n\n" + VALID_CSV,
    "title as wide as the table": "Scan,,\n,,\n" + VALID_CSV,
    "comment header": "# made by a code\n# " + VALID_CSV,
    "long preamble": "# x = 1, y = 2\n" * 300 + VALID_CSV,
    "comments": "x,y,run\n# y is x squared\n1.5,-0.002,007\n#note\n# 9,9,9\n2,30.25,b\n",
    "units": VALID_CSV.replace("run\n", "run\n[m],(keV),-\n"),
    "horizontal rule": VALID_CSV.replace("run\n", "run\n---,---,---\n"),
    "blank rows": "\nx,y,run\n\n1.5,-0.002,007\n,,\n  \n2,30.25,b\n,,\n\n",
    "case and spaces": VALID_CSV.replace("x,y,run", " X ,Y, Run"),
    "index": ",x,y,run\n0,1.5,-0.002,007\n1,2,30.25,b\n",
    "other columns": 'run,note,y,note,x\n007,"a, ""b""\n# c",-0.002,5" pipe,1.5\nb,,30.25,,2\n',
    "shot numbers": "shot,x,y,run\n#52011,1.5,-0.002,007\n#52012,2,30.25,b\n",
    "trailing delimiter in rows": "x,y,run\n1.5,-0.002,007,\n2,30.25,b,\n",
    "trailing delimiter in header": VALID_CSV.replace("run", "run,"),
    "d exponents": "x y run\n1.5D+00 -2.0d-03 007\n2.0D0 3.025D+01 b\n",
    "fortran": "x y run\n1.5D+00 -2.0d-03 007\n+2. 0.3025+002 b\n",
    "units in names": VALID_CSV.replace("x,y", "x (m/s),Y [keV]"),
    "units in aligned names": "# x [m s^-1]  y (keV) run\n1.5 -0.002 007\n2 30.25 b\n",
    "write.table": '"x" "y" "run"\n"7" 1.5 -0.002 "007"\n"9" 2 30.25 "b"\n',
    "repeated header": "# x y run\n1.5 -0.002 007\n# x y run\n2 30.25 b\n",
    "many comments": VALID_CSV.replace("run\n", "run\n" + "#note\n" * 60),
    "typographic minus": VALID_CSV.replace("-", "−"),
}


@pytest.fixture
def write_csv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_content(content):
        path = tmp_path / "t.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.mark.parametrize("dialect", DIALECTS)
def test_all_dialects_give_equal_values(write_csv, dialect):
    path = write_csv(DIALECTS[dialect])
    assert read_table(path, categorical=["run"]) == EXPECTED_COLUMNS
    assert {"x", "y", "run"} <= {strip_unit(name).lower() for name in read_column_names(path)}


@pytest.mark.parametrize("compression_module", [gzip, bz2, lzma])
def test_compressed_text_is_read(write_csv, compression_module):
    assert (
        read_table(write_csv(compression_module.compress(VALID_CSV.encode())), categorical=["run"])
        == EXPECTED_COLUMNS
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ascii_row_count", [0, 400_000])
def test_non_ascii_text_is_decoded_in_any_block(write_csv, encoding, ascii_row_count):
    text = "x\trun\r\n" + "1.5\ta\r\n" * ascii_row_count + "2\tµ °C €é\r\n"
    *_, last_batch = open_table(
        write_csv(text.encode(encoding)), ColumnRequest(("x",), ("run",))
    ).iter_batches()
    assert last_batch.categoricals["run"].names[-1] == "µ °C €é"


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("row_count", [0, 400_000])
def test_invalid_utf8_error_has_file_line_and_hint(write_csv, compress, newline, row_count):
    text = newline.join(["x,y,run", *["1,2,a"] * row_count, "1,2,é", "1,2,b", ""])
    with raises_code("table-invalid-encoding") as error:
        read_table(write_csv(compress(text.encode("cp1252"))))
    error.match(rf"t\.csv:{row_count + 2}: byte 0xe9 .*CSV UTF-8")


def test_utf16_is_rejected_at_line_1(write_csv):
    with raises_code("table-invalid-encoding") as error:
        read_table(write_csv(VALID_CSV.encode("utf-16")))
    error.match(r"t\.csv:1: ")


@pytest.mark.parametrize("prefix", ["", "x,y\n1,2\n"])
def test_overlong_line_is_rejected_with_bounded_memory(write_csv, prefix):
    path = write_csv(prefix + "1," * 15_000_000)
    tracemalloc.start()
    with raises_code("table-line-too-long") as error:
        read_table(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    error.match(rf"t.csv:{len(prefix) // 4 + 1}: .* 4,000,000 ")
    assert peak_bytes < 20e6


def test_rows_are_read_after_header_longer_than_first_block(write_csv):
    names = ["x", *(f"a_long_column_name_{i}" for i in range(20_000)), "y"]
    assert read_table(write_csv(",".join(names) + "\n1" + ",0" * 20_000 + ",2\n")) == {
        "x": [1],
        "y": [2],
    }


@pytest.mark.parametrize("missing_token", ["", "NA", "NaN", "null", '"NA"'])
def test_missing_token_is_not_a_category(write_csv, missing_token):
    assert read_table(write_csv(f"x,run\n1,{missing_token}\n2,None\n"), ["x"], ["run"])["run"] == [
        "",
        "None",
    ]


def test_control_characters_in_names_are_escaped(write_csv):
    with raises_code("table-missing-column") as error:
        read_table(write_csv("x,y\x1b[2J\x07\n1,2\n"))
    assert str(error.value).isprintable()


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("header", ["x y", "x,y", "a title\nx, y"])
def test_savetxt_round_trips_exactly(tmp_path, delimiter, header):
    data = np.random.default_rng(0).normal(size=(30, 2)) * [1e-200, 1e17]
    np.savetxt(tmp_path / "t.txt", data, delimiter=delimiter, header=header)
    assert read_table(tmp_path / "t.txt") == {"x": data[:, 0].tolist(), "y": data[:, 1].tolist()}


def test_pandas_round_trips(tmp_path):
    pd.DataFrame(EXPECTED_COLUMNS).to_csv(tmp_path / "t.csv", sep=";", decimal=",")
    assert read_table(tmp_path / "t.csv", categorical=["run"]) == EXPECTED_COLUMNS


@pytest.mark.parametrize("missing_token", ["", " ", "NA", "nan", "-NaN", "#N/A", "null"])
def test_missing_token_becomes_nan_and_row_is_kept(write_csv, missing_token):
    assert read_table(write_csv(f"x,y\n{missing_token},1\n2,3\n")) == {"x": [None, 2], "y": [1, 3]}


def test_row_with_only_unrequested_fields_has_missing_values(write_csv):
    assert read_table(write_csv("x,y,z\n1,2,3\n,,3\n")) == {"x": [1, None], "y": [2, None]}


def test_fortran_exponent_translation_preserves_categories(write_csv):
    assert read_table(write_csv("x,run\n1D2,1D2\n"), ["x"], ["run"]) == {"x": [100], "run": ["1D2"]}


def test_names_that_differ_by_case_are_different_columns(write_csv):
    assert read_table(write_csv("Q,q\n1,2\n"), ["q", "Q"]) == {"q": [2], "Q": [1]}
    with raises_code("table-missing-column") as error:
        read_table(write_csv("q,z\n1,2\n"), ["q", "Q"])
    error.match("column 'Q'")


def test_inferred_optional_and_dual_type_columns(write_csv):
    path = write_csv("x,y,z\n01,2,a\n3,,4\n")
    columns = read_table(
        path, ["x", "w"], ["x"], numeric_or_categorical=("y", "z"), optional=frozenset({"w"})
    )
    assert columns == {"x": [1, 3, "01", "3"], "y": [2, None], "z": ["a", "4"]}


@pytest.mark.parametrize(
    ("content", "code", "pattern"),
    [
        ("x,y,z\n1,2,3\n4,5", "table-field-count", "t.csv:3: .* 2 fields.*truncated"),
        ("x,y\n" + "1,2.50e-03\n" * 12 + "1,2.50e-0", "table-truncated", "t.csv:14: .*'2.50e-0'"),
        ("x,y\n1,2\n1,5,2\n", "table-field-count", "t.csv:3: .* 3 fields"),
        ("x,y\n1,5,2,5\n", "table-field-count", "t.csv:2: .*';'"),
        ("x,y\n1,2,\n1,5,2\n", "table-field-count", "t.csv:3: .* 3 fields"),
        ("x y z\n1 2 3\n1   3\n", "table-field-count", "t.csv:3: .* nan "),
        ("x,y,x\n1,2,3\n", "name-ambiguous", r"t.csv:1: 'x' .*'x' \(column 1\), 'x' \(column 3\)"),
        ("x,yy\n1,2\n", "table-missing-column", "t.csv:1: .*'y'.*'yy'"),
        ("x,y\n1,2\n\n3,oops\n", "table-invalid-number", "t.csv:4: 'oops' .*'y'"),
        ("x,y\n1_0,2\n", "table-invalid-number", "t.csv:2: '1_0'"),
        ("x,y\n#DIV/0!,2\n", "table-invalid-number", "t.csv:2: '#DIV/0!' .*'x'"),
        ("x y\n1 *****\n", "table-invalid-number", "t.csv:2: .*Fortran"),
        ("x;y\n1,234;2\n", "table-invalid-number", "t.csv:2: '1,234' .*thousands separator"),
        ('x,y\n"1,234",2.5\n', "table-invalid-number", "thousands separator"),
        ("x;y\n0,5;1.234\n", "table-invalid-number", "'1.234' .*decimal commas"),
        ("x,y\n1,2\nx,y\n3,4\n", "table-invalid-number", "t.csv:3: .*header"),
        ("# x y z\n1 2 3\n# y x z\n2 1 3\n", "table-conflicting-header", "t.csv:3: "),
        ("x,y\n1,2\n#y,x\n2,1\n", "table-conflicting-header", "t.csv:3: "),
        ("# x y\n1 2\n# y x\n2 1\n", "table-conflicting-header", "t.csv:3: "),
        ("x,y\n1,2\n3,2024-01-05\n", "table-invalid-number", "t.csv:3: '2024-01-05' .*'y'"),
        ("x,y\n3,2024-01-05\n1,2\n", "table-invalid-time", "t.csv:3: '2' .*'y'"),
        ("x,y\n3,01/02/2024\n", "table-invalid-number", "ISO 8601"),
        ("x,y [eV],y [keV]\n1,2,3\n", "name-ambiguous", "t.csv:1: 'y'"),
        ("x,y[0]\n1,2\n", "table-missing-column", "'y'"),
        ("x y\n1 5 2\n2 5 3\n", "table-field-count", "t.csv:2: .* 3 fields.*row.names"),
        (
            "x,y,é\n".encode() + b"1,2,a\n" * 200_000 + b"1,2,\xe9\n",
            "table-invalid-encoding",
            "t.csv:200002: ",
        ),
        ("1,2\nx,y\n3,4\n", "table-row-before-header", "t.csv:1: "),
        ("z,x,y\n0,1,2\n#0,3,4\n", "table-ambiguous-comment", "t.csv:3: "),
        ("z,x,y\n0,1,2\n####,3,4\n", "table-ambiguous-comment", "t.csv:3: "),
        ("z,x,y\n#7,1,2\n#8,3,4\n#9,3", "table-field-count", "t.csv:4: .* 2 fields"),
        ('x,y,z\n1,2,"open\n3,4,b\n', "table-invalid-quoting", "t.csv:2: "),
        ("1,2\n3,4\n", "table-missing-header", "t.csv"),
        ("1.5e0,2,3\n3,4,5\n", "table-missing-header", "t.csv"),
        ("x,y\n", "table-no-rows", "t.csv"),
        ("x,y\n,\n\n", "table-no-rows", "t.csv"),
        ("", "file-empty", "t.csv"),
        ("x,y\n1,2\n\0\0\0", "table-binary-data", "t.csv:3: "),
        (gzip.compress(VALID_CSV.encode(), mtime=0)[:-10], "file-unreadable", "t.csv .*truncated"),
        (
            "version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "file-lfs-pointer",
            "git lfs pull",
        ),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_corrupt_or_ambiguous_text_is_rejected(write_csv, content, code, pattern):
    with raises_code(code) as error:
        read_table(write_csv(content))
    error.match(pattern)


def test_locate_row_returns_line_numbers_across_blocks(write_csv):
    row_count = 90_000
    lines = [f'{i},{i / 8},"a\nb"' if i < 20_000 else f"{i},{i / 8},c" for i in range(row_count)]
    table = open_table(
        write_csv("title\n\nx,y,z\n" + "\n".join(lines) + "\n"), ColumnRequest(("x", "y"))
    )
    batches = list(table.iter_batches())
    assert len(batches) > 2
    assert np.array_equal(
        np.concatenate([batch.numbers["y"] for batch in batches]), np.arange(row_count) / 8
    )
    assert batches[0].locate_row(1) == "t.csv:6"
    assert batches[-1].locate_row(batches[-1].row_count - 1) == f"t.csv:{3 + 20_000 + row_count}"
    assert row_count <= table.max_row_count <= row_count + 20_001


@pytest.mark.parametrize(
    "dialect",
    [
        "commas",
        "decimal commas",
        "aligned",
        "spaces after commas",
        "trailing delimiter in rows",
        "d exponents",
        "write.table",
        "comments",
    ],
)
def test_common_dialects_use_arrow_parser(write_csv, monkeypatch, dialect):
    monkeypatch.delattr(text_table.TextTable, "_parse_by_line")
    assert read_table(write_csv(DIALECTS[dialect]), categorical=["run"]) == EXPECTED_COLUMNS


EDGE_CASE_FIELDS = [
    "",
    " ",
    "NA",
    " 1 ",
    "1D3",
    "1e",
    ".",
    "---",
    "#1",
    "# a",
    '"1"',
    '"',
    '""',
    "1,5",
]
FIELDS = st.one_of(st.floats().map(repr), st.integers().map(str), st.sampled_from(EDGE_CASE_FIELDS))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(",;\t "), st.lists(st.lists(FIELDS, min_size=3, max_size=3), max_size=3))
def test_arrow_parser_matches_line_parser(tmp_path_factory, delimiter, rows):
    path = tmp_path_factory.getbasetemp() / "parsers.csv"
    path.write_text("".join(delimiter.join(row) + "\n" for row in ["zxr", "123", *rows]))

    def read_values_or_error():
        try:
            return read_table(path, ["x"], ["r"])
        except InputError as error:
            return error.code, str(error)

    fast_path_result = read_values_or_error()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_table.arrow_parser, "parse_block", lambda *_: None)
        assert read_values_or_error() == fast_path_result
