import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import yaml

from support import REPOSITORY, generate_stored_columns, get_rejecting_cases

OVERLAP_CASE = "overlap[test]"
ROW_COUNT = 5_000


def generate_table(rng, inputs):
    """`inputs` has shape (input_count, row_count), and becomes the columns x0, x1, ..."""
    input_columns = {f"x{index}": column for index, column in enumerate(inputs)}
    return generate_stored_columns(rng, inputs.shape[1]) | input_columns


def get_overlap_case(project, calibration, test, /, leaked_count=0, **spec_keys):
    test = {name: np.append(test[name], calibration[name][:leaked_count]) for name in test}
    project.write_table("cal.csv", calibration)
    project.write_table("test.csv", test)
    project.write_spec(inputs=[name for name in test if name[1:].isdigit()] or None, **spec_keys)
    return project.get_cases()[OVERLAP_CASE]


def get_leaked_row_counts(case):
    """Return the matching row count for each reference table with significant overlap."""
    return {
        name: overlap["matching_rows"]
        for name, overlap in case.figures["against"].items()
        if not overlap["by_chance"]
    }


@pytest.mark.parametrize(
    ("source_stem", "reference_name"), [("v1-validation", "calibration"), ("train", "training")]
)
def test_leaked_rows_of_transport_tables_are_detected(project, source_stem, reference_name):
    directory = REPOSITORY / "fixtures/transport-iter"
    spec = yaml.safe_load((REPOSITORY / "specs/_transport.yaml").read_bytes())
    columns = [*spec["inputs"], *spec["outputs"]]
    test, source = (
        pyarrow.csv.read_csv(directory / f"{stem}.csv").select(columns)
        for stem in ("v1-test", source_stem)
    )
    project.write_spec(
        model={"onnx": str(directory / "model.onnx")},
        inputs=spec["inputs"],
        outputs=spec["outputs"],
        training={"data": str(directory / "train.csv")},
        calibration={"data": str(directory / "v1-validation.csv")},
    )
    project.write_table("test.csv", test)
    assert not get_rejecting_cases(project.get_cases())
    project.write_table("test.csv", pa.concat_tables([test, source.slice(123, 16)]))
    cases = project.get_cases()
    assert get_rejecting_cases(cases) == [OVERLAP_CASE]
    case = cases[OVERLAP_CASE]
    assert case.code == "overlap-shared-rows"
    assert get_leaked_row_counts(case) == {reference_name: 16}
    assert case.figures["examined"] == len(test) + 16
    assert ("training" in case.message) == (reference_name == "training")
    first_leaked_line = len(test) + 2
    assert str(first_leaked_line) in case.message.replace(",", "")


@pytest.mark.parametrize("input_count", [0, 1, 2, 5])
@pytest.mark.parametrize("leaked_count", [0, 3, 60])
def test_leaked_rows_are_counted_and_fail_above_one_percent(
    project, rng, input_count, leaked_count
):
    tables = (generate_table(rng, rng.uniform(size=(input_count, ROW_COUNT))) for _ in range(2))
    case = get_overlap_case(project, *tables, leaked_count)
    assert case.verdict == ("fail" if leaked_count > ROW_COUNT / 100 else "pass")
    assert case.figures["shared_rows"] == leaked_count
    assert not case.figures["against"]["calibration"]["runs_compared"]
    assert "group" not in case.message


@pytest.mark.parametrize("input_count", [0, 1, 2, 5])
def test_float32_copy_is_detected(project, rng, input_count):
    table = generate_table(rng, rng.uniform(size=(input_count, ROW_COUNT)))
    project.write_table("cal.csv", table)
    float32_table = pa.table({name: values.astype(np.float32) for name, values in table.items()})
    pyarrow.parquet.write_table(float32_table, project.root / "specs/test.parquet")
    project.write_spec(
        inputs=[f"x{index}" for index in range(input_count)] or None,
        splits={"test": {"data": "test.parquet", "coverage": "exchangeable"}},
    )
    case = project.get_cases()[OVERLAP_CASE]
    assert (case.verdict, case.code) == ("fail", "overlap-shared-rows")
    assert get_leaked_row_counts(case) == {"calibration": ROW_COUNT}


def generate_dependent_inputs(rng):
    x = rng.uniform(size=ROW_COUNT).round(6)
    return np.stack([x**2, x, np.sin(9 * x), np.abs(x - 0.5)])


def generate_inputs_with_ratio(rng):
    numerator, denominator = rng.uniform(1, 2, (2, ROW_COUNT)).round(3)
    return np.stack([numerator, denominator, numerator / denominator])


COLLIDING_INPUT_GENERATORS = {
    "exact zeros": lambda rng: (
        rng.uniform(size=(3, ROW_COUNT)) * (rng.uniform(size=ROW_COUNT) < 0.7)
    ),
    "rare zeros": lambda rng: rng.uniform(size=(3, ROW_COUNT)) * (np.arange(ROW_COUNT) > 0),
    "coarse grid": lambda rng: rng.integers(5, size=(3, ROW_COUNT)) / 7,
    "fine grid": lambda rng: rng.integers(200, size=(3, ROW_COUNT)) / 199,
    "one rounded column": lambda rng: rng.uniform(size=(1, ROW_COUNT)).round(4),
    "two rounded columns": lambda rng: rng.normal(scale=0.1, size=(2, ROW_COUNT)).round(4),
    "dependent columns": generate_dependent_inputs,
    "ratio of rounded columns": generate_inputs_with_ratio,
}


@pytest.mark.parametrize("distribution", COLLIDING_INPUT_GENERATORS)
def test_random_collisions_are_not_overlap(project, rng, distribution):
    generate_inputs = COLLIDING_INPUT_GENERATORS[distribution]
    for _ in range(8):
        tables = (generate_table(rng, generate_inputs(rng)) for _ in range(2))
        case = get_overlap_case(project, *tables)
        assert case.verdict == "pass", case.message


def test_low_cardinality_columns_do_not_mask_leakage(project, rng):
    def generate_inputs():
        return np.stack(
            [
                rng.uniform(size=ROW_COUNT),
                rng.integers(3, size=ROW_COUNT),
                np.ones(ROW_COUNT),
                rng.uniform(size=ROW_COUNT),
            ]
        )

    tables = (generate_table(rng, generate_inputs()) for _ in range(2))
    assert get_overlap_case(project, *tables, leaked_count=60).verdict == "fail"


def test_shuffled_copy_on_coarse_grid_is_detected(project, rng):
    table = generate_table(rng, COLLIDING_INPUT_GENERATORS["coarse grid"](rng))
    permutation = rng.permutation(ROW_COUNT)
    shuffled_table = {name: values[permutation] for name, values in table.items()}
    assert get_overlap_case(project, table, shuffled_table).verdict == "fail"


@pytest.mark.parametrize(("where", "verdict"), [(None, "fail"), ({"run": [1]}, "pass")])
def test_shared_file_overlaps_unless_filters_differ(project, rng, where, verdict):
    grid = {"x": rng.integers(5, size=ROW_COUNT)}
    project.write_table("cal.csv", generate_stored_columns(rng, ROW_COUNT, group_count=2) | grid)
    split = {"data": "cal.csv", "coverage": "exchangeable", "group": "none"}
    split |= {"where": where} if where else {}
    calibration = {"data": "cal.csv", "where": {"run": [0]}, "group": "none"}
    project.write_spec(inputs=["x"], calibration=calibration, splits={"test": split})
    assert project.get_cases()[OVERLAP_CASE].verdict == verdict


@pytest.mark.parametrize(
    ("scope", "verdict", "code", "shared_groups"),
    [("all", "fail", "overlap-shared-group", ("19",)), ("table", "pass", "overlap-pass", ())],
)
def test_shared_group_fails_unless_scope_is_table(
    project, rng, scope, verdict, code, shared_groups
):
    group = {"group": {"column": "run", "scope": scope}}
    case = get_overlap_case(
        project,
        generate_stored_columns(rng, 1_000, group_count=20),
        generate_stored_columns(rng, 1_000, group_count=20, first_group=19),
        calibration={"data": "cal.csv", "group": "none"},
        splits={"test": {"data": "test.csv", "coverage": "exchangeable"} | group},
    )
    assert (case.verdict, case.code) == (verdict, code)
    assert case.figures["against"]["calibration"]["runs"] == shared_groups
    assert ("19" in case.message) == bool(shared_groups)


def test_calibration_on_training_rows_fails(project):
    project.write_valid_tables()
    project.write_spec(inputs=["x"], training={"data": "cal.csv"})
    cases = project.get_cases()
    assert get_rejecting_cases(cases) == ["overlap"]
    assert cases["overlap"].code == "overlap-shared-rows"
    assert get_leaked_row_counts(cases["overlap"]) == {"training": 1_000}


@pytest.mark.parametrize(("first_test_index", "verdict"), [(50, "pass"), (25, "fail")])
def test_small_tables_on_coarse_grid_may_share_few_rows(project, rng, first_test_index, verdict):
    def generate_grid_table(first_index):
        indices = np.append(np.arange(4), first_index + np.arange(46))
        return generate_table(rng, np.stack([indices % 11, indices // 11]) / 10)

    tables = generate_grid_table(4), generate_grid_table(first_test_index)
    assert get_overlap_case(project, *tables).verdict == verdict


def test_three_leaked_rows_in_small_table_fail(project, rng):
    tables = (generate_table(rng, rng.uniform(size=(2, 100))) for _ in range(2))
    assert get_overlap_case(project, *tables, 3).verdict == "fail"
