"""Builds a certificate for each scenario that the report must explain."""

import numpy as np
import xarray

from pytest_conformal.api import Pipeline
from pytest_conformal.records.schema import History
from pytest_conformal.spec.loading import load_spec
from support import MODEL_SHA256, generate_stored_columns

MARKUP_NAME = "<img src=x onerror=window.injected=1>"
MARKDOWN_NAME = "T<Tcrit|*x*"


def make_splits(**keys):
    return {"test": {"data": "test.csv", "coverage": "exchangeable"} | keys}


def run_pipeline(project, stem="m", approved=None):
    """`approved` is the certificate whose record is the baseline."""
    source = load_spec(project.root / "specs" / f"{stem}.yaml")
    return Pipeline(source, History(approved and approved.record_data), f"specs/{stem}.yaml").run()


def build_scenarios(project):
    """Return the certificates by spec name."""
    rng, certificates = np.random.default_rng(1), {}

    def add_scenario(
        name, output_names=("y",), row_count=600, scale=1.0, group_count=None, split=(), **keys
    ):
        correlation = 0.3 if group_count else 0.0
        for table, table_scale, first_group in (("cal", 1.0, 0), ("test", scale, 100)):
            columns = generate_stored_columns(
                rng, row_count, output_names, table_scale, group_count, correlation, first_group
            )
            columns |= {
                f"{output}_std": rng.uniform(0.8, 1.2, row_count) for output in output_names
            }
            project.write_table(f"{name}-{table}.csv", columns | {"ok": 1 * (columns["x"] < 0.75)})
        group = {"group": "run"} if group_count else {}
        defaults = {
            "model": {"sha256": rng.bytes(32).hex()},
            "inputs": ["x"],
            "outputs": list(output_names),
            "calibration": {"data": f"{name}-cal.csv"} | group,
            "splits": make_splits(data=f"{name}-test.csv", **group, **dict(split)),
        }
        project.write_spec(name, **defaults | keys)
        certificates[name] = run_pipeline(project, name)

    shared_model = {"sha256": MODEL_SHA256}
    reason = f"Reviewed {MARKUP_NAME}"
    waiver = {"case": "coverage[test-y]", "model": MODEL_SHA256[:12], "reason": reason}
    description = {"about": "Last winter's inputs."}
    add_scenario("valid", use="Heat flux.", model=shared_model, split=description)
    add_scenario("narrow", scale=2.0, use="Particle flux at the edge.")
    add_scenario(
        "markup", (MARKDOWN_NAME, MARKUP_NAME), scale=2.0, use=f"</style>{MARKUP_NAME} @all"
    )
    add_scenario("waived", scale=2.0, model=shared_model, waivers=[waiver])
    add_scenario("expired", scale=2.0, waivers=[waiver])
    add_scenario("few-rows", row_count=30)
    add_scenario("pooled", group_count=60)
    add_scenario("joint", ("y", "z"), joint=True)
    add_scenario("binned", outputs={"y": {"by": {"prediction": [0]}}}, guard={"column": "ok"})
    add_scenario("scores", outputs={"y": {"score": "normalized", "unit": "m"}})
    project.write_spec("unreadable", calibration={"data": "absent.csv"})
    removed_keys = dict.fromkeys(["outputs", "calibration", "splits"])
    project.write_spec("unlabelled", no_interval=f"No labels {MARKUP_NAME}", **removed_keys)
    certificates |= {name: run_pipeline(project, name) for name in ("unreadable", "unlabelled")}
    return certificates | {"retrained": build_retrained_scenario(project)}


def build_retrained_scenario(project):
    """The model has 5% larger residuals than the approved model, and smaller tables."""
    project.write_valid_tables()
    project.write_spec("retrained", splits=make_splits(demonstrate=0.85))
    approved = run_pipeline(project, "retrained")
    project.write_valid_tables(row_count=700, seed=1, scale=1.05)
    project.write_spec("retrained", model={"sha256": "cd" * 32})
    return run_pipeline(project, "retrained", approved)


def build_array_scenario(project, axes, **output_keys):
    """Residuals grow along the first axis. In the test table they triple in its last fifth."""
    rng = np.random.default_rng(2)
    grid = np.meshgrid(*(np.linspace(0, 1, len(values)) for values in axes.values()), indexing="ij")
    for table, edge_factor in (("cal", 1), ("test", 3)):
        peak = rng.uniform(0.3, 0.7, (300, *[1] * len(axes)))
        predictions = 10 * np.exp(-sum((coordinate - peak) ** 2 for coordinate in grid) / 0.05)
        std = (0.1 + 0.5 * grid[0]) * np.where(grid[0] > 0.8, edge_factor, 1)
        labels = predictions + std * rng.normal(size=predictions.shape)
        dimensions = ("row", *axes)
        coordinates = {
            axis: (axis, values, {"units": "s" if axis == "time" else "m"})
            for axis, values in axes.items()
        }
        columns = {"T": (dimensions, labels), "T_pred": (dimensions, predictions)}
        xarray.Dataset(columns, coordinates).to_netcdf(project.write_file(f"specs/{table}.nc", ""))
    project.write_spec(
        outputs={"T": {"unit": "keV"} | output_keys},
        calibration={"data": "cal.nc"},
        splits=make_splits(data="test.nc"),
    )
    return run_pipeline(project)
