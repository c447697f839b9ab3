"""The keys of records, `results.json` and `figures` are public, whatever the Python names are.

Never rename or remove a key in wire-names.json without a new format number and a migration.
"""

import json

import pytest
from msgspec import inspect

from pytest_conformal.checks import (
    bounds,
    closed_loop,
    demonstrate,
    exact_rank,
    guard,
    independence,
    no_interval,
    overlap,
    point_rank,
    regression,
    robustness,
    slices,
    width,
)
from pytest_conformal.checks.runner import CHECKS
from pytest_conformal.coverage.support import SupportOverlap
from pytest_conformal.records.metrics import CoverageMetrics
from pytest_conformal.records.results import ResultsFile, read_results
from pytest_conformal.records.schema import RecordData
from support import REPOSITORY, raises_code

GOLDEN_PATHS = json.loads((REPOSITORY / "tests/records/wire-names.json").read_bytes())
WIRE_TYPES = {
    "record": RecordData,
    "results": ResultsFile,
    "figures.bounds": bounds.BoundsMetrics,
    "figures.closed_loop": closed_loop.ClosedLoopMetrics,
    "figures.coverage": CoverageMetrics,
    "figures.demonstrate": demonstrate.DemonstrateMetrics,
    "figures.exact_rank": exact_rank.ExactRankMetrics,
    "figures.exact_rank.points": point_rank.PointRankMetrics,
    "figures.guard": guard.GuardSplitMetrics,
    "figures.guard.probe": guard.GuardProbeMetrics,
    "figures.independence": independence.IndependenceMetrics,
    "figures.no_interval": no_interval.NoIntervalMetrics,
    "figures.overlap": overlap.OverlapMetrics,
    "figures.regression": regression.RegressionMetrics,
    "figures.regression.spec": regression.RequirementsMetrics,
    "figures.robustness": robustness.RobustnessMetrics,
    "figures.slices": slices.SliceMetrics,
    "figures.toward": SupportOverlap,
    "figures.width": width.WidthMetrics,
}


def iter_wire_paths(type_info, prefix=""):
    """Yield the path of every key, such as `outputs.*.bins[].rows`."""
    match type_info:
        case inspect.DataclassType():
            pytest.fail(f"{prefix} is a dataclass, whose field names cannot differ from its keys")
        case inspect.StructType():
            for field in type_info.fields:
                path = f"{prefix}.{field.encode_name}".removeprefix(".")
                yield path
                yield from iter_wire_paths(field.type, path)
        case inspect.DictType():
            yield from iter_wire_paths(type_info.value_type, f"{prefix}.*")
        case inspect.CollectionType():
            yield from iter_wire_paths(type_info.item_type, f"{prefix}[]")
        case inspect.TupleType():
            for item_type in type_info.item_types:
                yield from iter_wire_paths(item_type, f"{prefix}[]")
        case inspect.UnionType():
            for member_type in type_info.types:
                yield from iter_wire_paths(member_type, prefix)


@pytest.mark.parametrize("name", WIRE_TYPES)
def test_wire_names_match_the_golden_file(name):
    actual_paths = set(iter_wire_paths(inspect.type_info(WIRE_TYPES[name])))
    assert actual_paths == set(GOLDEN_PATHS[name])


def test_golden_file_covers_every_check():
    assert GOLDEN_PATHS.keys() == WIRE_TYPES.keys()
    check_names = {check.__name__.rpartition(".")[2] for check in CHECKS}
    assert check_names == {name.split(".")[1] for name in WIRE_TYPES if name.startswith("figures.")}


def test_written_files_have_every_golden_key(project):
    project.write_valid_tables()
    project.write_spec()
    project.certify(reports=project.root / "reports")
    results = project.read_results("reports")
    record = json.loads((project.root / "reports" / results["specs"]["m"]["record"]).read_bytes())

    def get_golden_keys(name, prefix=""):
        paths = (path for path in GOLDEN_PATHS[name] if path.startswith(prefix))
        return {key for path in paths if "." not in (key := path.removeprefix(prefix))}

    assert results.keys() == get_golden_keys("results")
    assert results["specs"]["m"].keys() == get_golden_keys("results", "specs.*.")
    assert record.keys() == get_golden_keys("record") | {"checksum"}
    assert record["cases"] == results["cases"]
    for case in results["cases"]:
        assert case.keys() == get_golden_keys("results", "cases[].")
        assert case["figures"].keys() == get_golden_keys(f"figures.{case['check']}")


def test_read_results_rejects_a_value_of_the_wrong_type(project):
    content = {"format": 1, "verdict": "certified", "specs": {"m": 3}, "cases": []}
    with raises_code("record-unrecognized-file") as error:
        read_results(project.write_file("results.json", json.dumps(content)))
    assert "specs" in str(error.value)
