"""Each calibration method's coverage and interval score on the reference transport data.

Run: python tests/benchmarks/methods.py
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from pytest_conformal.spec.loading import load_spec
from support import REPOSITORY, Project

FLUXES = ("Q_e", "Q_i", "Gamma_e")
MACHINES = ("iter", "mast-u")
SPLIT_TITLES = {"v1-test": "Box", "v3-test": "Held-out trajectories", "v2-active": "`v2-active`"}
# name: (calibration table, score, calibration keys). The first is the baseline of the scores.
METHODS = {
    "absolute": ("box", "absolute", {}),
    "normalized": ("box", "normalized", {}),
    "quantile": ("box", "quantile", {}),
    "learned": ("box", "learned", {}),
    "by radius": ("box", "absolute", {"by": {"column": "r_over_a", "edges": [0.5, 0.7]}}),
    "probability 0.95": ("box", "absolute", {"guarantee": {"probability": 0.95}}),
    "joint": ("box", "absolute", {}),
    "toward `v2-active`": ("box", "absolute", {}),
    "trajectories": ("trajectories", "absolute", {}),
    "trajectories, new-run": ("trajectories", "absolute", {"guarantee": "new-run"}),
}


def compute_metrics(project, machine, method):
    """Return the coverage and the interval score, as (2, splits, fluxes)."""
    directory = REPOSITORY / "fixtures" / f"transport-{machine}"
    calibration_name, score, calibration_keys = METHODS[method]

    def select_trajectories(first_group):
        where = {"run": {"min": first_group, "max": first_group + 19}}
        return {"data": str(directory / "v3-trajectories.csv"), "where": where, "group": "run"}

    tables = {name: {"data": str(directory / f"{name}.csv")} for name in SPLIT_TITLES}
    tables["v3-test"] = select_trajectories(20)
    calibration_tables = {
        "box": {"data": str(directory / "v1-validation.csv")},
        "trajectories": select_trajectories(0),
    }
    if method.startswith("toward"):
        calibration_keys = {"toward": tables["v2-active"]}
    project.write_spec(
        model={"onnx": str(directory / "model.onnx")},
        inputs=list(load_spec(REPOSITORY / "specs" / "transport-iter.yaml").spec.inputs),
        outputs={flux: {"transform": "signed-log", "score": score} for flux in FLUXES},
        calibration=calibration_tables[calibration_name] | calibration_keys,
        joint=method == "joint",
        splits={name: table | {"coverage": "conservative"} for name, table in tables.items()},
    )
    cases = project.get_cases()
    return [
        [[cases[f"coverage[{split}-{flux}]"].figures[key] for flux in FLUXES] for split in tables]
        for key in ("coverage", "interval_score")
    ]


def main():
    """Print the range of the six fluxes' coverages, and their mean relative interval score."""
    headers = [header for title in SPLIT_TITLES.values() for header in (title, "score")]
    print(f"| Method | {' | '.join(headers)} |\n{'|---' * 7}|")
    baseline_scores = None
    with tempfile.TemporaryDirectory() as directory:
        project = Project(Path(directory))
        for method in METHODS:
            metrics = [compute_metrics(project, machine, method) for machine in MACHINES]
            coverages, scores = np.concatenate(metrics, axis=-1)
            if baseline_scores is None:
                baseline_scores = scores
            score_ratios = (scores / baseline_scores).mean(axis=1)
            cells = [
                f"{min(split_coverages):.2f}–{max(split_coverages):.2f} | {ratio:.2f}"
                for split_coverages, ratio in zip(coverages, score_ratios, strict=True)
            ]
            print(f"| {method} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
