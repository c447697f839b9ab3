"""The model hash covers every file of the model, with the content that was read."""

import hashlib
import json
import pickle
import re
import shutil

import h5py
import numpy as np
import pytest
import yaml

from pytest_conformal import load_record
from pytest_conformal.cli import main
from pytest_conformal.resources import DRIFT, FileManifest
from pytest_conformal.spec.loading import load_spec
from support import get_rejecting_cases, raises_code

PRELUDE = "import numpy as np\nfrom pathlib import Path\ndirectory = Path(__file__).parent\n"
ADAPTER = f"""{PRELUDE}
a, b = (np.loadtxt(directory / name) for name in ("a.txt", "b.txt"))
def predict(x): return (a + b) * x[:, 0]
def other(x): return predict(x)
"""
MODEL_WITH_FILES = {"python": "adapter.py:predict", "files": ["a.txt", "b.txt"]}
SINGLE_FILE_MODEL = {"python": "plain.py:predict"}


@pytest.fixture(autouse=True)
def spec_directory(project, monkeypatch):
    rng = np.random.default_rng(0)
    for name in ("cal.csv", "test.csv"):
        x = rng.uniform(size=600)
        project.write_table(name, {"x": x, "y": 30 * x + rng.normal(size=600), "y_pred": 30 * x})
    contents = {"adapter.py": ADAPTER, "a.txt": "10\n", "b.txt": "20\n"}
    for name, text in (contents | {"plain.py": "def predict(x): return 30 * x[:, 0]\n"}).items():
        project.write_file(f"specs/{name}", text)
    monkeypatch.chdir(project.root)
    return project.root / "specs"


def get_errors(project):
    """Return the messages of the error cases, by code."""
    cases = project.get_cases().values()
    return {case.code: case.message for case in cases if case.verdict == "error"}


def swap_weights(spec_directory):
    (spec_directory / "a.txt").write_text("20\n")
    (spec_directory / "b.txt").write_text("10\n")


def build_spec_keys(role, section):
    """Return spec keys that set the section `role` to `section`, and its function's body."""
    box = {"box": {"x": [0, 0.9]}}
    loop = {"reference": "reference.json", "tolerances": {"y": 1}, "draws": 20}
    return {
        "model": ({"model": section}, "3 * w() * x[:, 0]"),
        "guard": ({"guard": section}, "x[:, 0] < w()"),
        "fallback": ({"guard": box | {"fallback": section}}, "3 * w() * x[:, 0]"),
        "closed_loop": (
            {"closed_loop": loop | section},
            "{'y': 0 * x(np.ones((1, 1)))[0, 0] + w()}",
        ),
    }[role]


@pytest.mark.parametrize("role", ["model", "guard", "fallback", "closed_loop"])
def test_unlisted_file_error_suggests_files_line(project, role):
    section = {"python": "custom.py:run", "files": ["b.txt"]}
    keys, body = build_spec_keys(role, section)
    project.write_file("specs/reference.json", '{"y": 10}')
    project.write_file(
        "specs/custom.py",
        f"{PRELUDE}w = lambda: np.loadtxt(directory / 'a.txt')\nrun = lambda x: {body}",
    )
    project.write_spec(inputs=["x"], **{"model": SINGLE_FILE_MODEL} | keys)
    line = re.search(r"files: \[.*?\]", get_errors(project)["file-unlisted"])
    assert line
    assert yaml.safe_load(line[0]) == {"files": ["b.txt", "a.txt"]}
    project.write_spec(
        inputs=["x"],
        **{"model": SINGLE_FILE_MODEL}
        | build_spec_keys(role, section | yaml.safe_load(line[0]))[0],
    )
    assert not get_rejecting_cases(project.get_cases())


def test_src_layout_is_traced_and_packages_are_recorded(project, spec_directory, monkeypatch):
    project.write_file("src/lab/__init__.py", "import numpy\nW = 30")
    project.write_file("specs/custom.py", "import lab\ndef predict(x): return lab.W * x[:, 0]")
    monkeypatch.syspath_prepend(project.root / "src")
    project.write_spec(inputs=["x"], model={"python": "custom.py:predict"})
    assert "../src/lab/__init__.py" in get_errors(project)["file-unlisted"]
    project.write_spec(
        inputs=["x"], model={"python": "custom.py:predict", "files": ["../src/**/*.py"]}
    )
    assert json.loads(project.write_record().read_bytes())["model"]["packages"] == {
        "numpy": np.__version__
    }


@pytest.mark.parametrize(
    ("weights", "is_changed"),
    [([30.05, 0], True), ([30, 1], True), ([30 + 1e-5, 0], False)],
    ids=["every row", "one row in fifty", "rounding only"],
)
def test_change_to_weights_read_by_native_code_is_detected(
    project, spec_directory, weights, is_changed
):
    source = f"{PRELUDE}import h5py\nwith h5py.File(directory / 'w.h5') as f: w = f['w'][()]\n"
    project.write_file(
        "specs/custom.py", f"{source}predict = lambda x: w[0] * x + w[1] * (x < 0.02)"
    )
    project.write_spec(inputs=["x"], model={"python": "custom.py:predict"})
    detections = []
    for values in ([30, 0], weights, weights):
        with h5py.File(spec_directory / "w.h5", "w") as file:
            file["w"] = values
        cases = project.certify(reports="reports").cases
        detections.append(any(case.code == "model-unhashed-change" for case in cases))
    assert detections == [False, is_changed, is_changed]


def test_changed_transform_is_not_an_unhashed_model_change(project, rng):
    for name in ("cal.csv", "test.csv"):
        x = rng.uniform(4, 5, 600)  # far from 0, so that both transforms cover every slice
        project.write_table(name, {"x": x, "y": 30 * x + rng.normal(size=600)})
    for transform in ("identity", "signed-log"):
        project.write_spec(
            inputs=["x"], model=SINGLE_FILE_MODEL, outputs={"y": {"transform": transform}}
        )
        assert project.certify(reports="reports").verdict == "certified"


def test_swapped_weights_are_not_served_or_approved(project, spec_directory):
    project.write_spec(inputs=["x"], model=MODEL_WITH_FILES)
    assert project.run_pytest().returncode == 0
    record = project.root / "reports" / project.read_results()["specs"]["m"]["record"]
    files = [spec_directory / name for name in ("adapter.py", "a.txt", "b.txt")]
    load_record(record, files)
    swap_weights(spec_directory)
    with raises_code("record-model-mismatch"):
        load_record(record, files)
    assert main(["approve"]) == 1


def test_different_function_is_not_served(project):
    project.write_spec(inputs=["x"], model=MODEL_WITH_FILES)
    load_record(record := project.write_record(), "specs/adapter.py:predict")
    with raises_code("record-model-mismatch"):
        load_record(record, "specs/adapter.py:other")


@pytest.mark.parametrize("change", ["swap", "function"])
def test_waiver_expires_when_model_changes(project, spec_directory, change):
    project.write_spec(inputs=["x"], model=MODEL_WITH_FILES)
    sha256 = json.loads(project.write_record().read_bytes())["model_sha256"]
    keys = {"inputs": ["x"], "outputs": {"y": {"max_half_width": 0.1}}}
    project.write_spec(model=MODEL_WITH_FILES, **keys)
    (case,) = get_rejecting_cases(project.get_cases())
    keys["waivers"] = [{"case": case, "model": sha256, "reason": "Accepted for this model."}]
    project.write_spec(model=MODEL_WITH_FILES, **keys)
    assert not get_rejecting_cases(project.get_cases())
    if change == "swap":
        swap_weights(spec_directory)
    else:
        project.write_spec(model=MODEL_WITH_FILES | {"python": "adapter.py:other"}, **keys)
    assert case in get_rejecting_cases(project.get_cases())


def test_stored_predictions_are_stale_after_swapping_weights(project, spec_directory):
    model = {"sha256": "ab" * 32, "files": ["a.txt", "b.txt"]}
    project.write_spec(model=model)
    actual_sha256 = re.search("[0-9a-f]{64}", get_errors(project)["model-hash-mismatch"])[0]
    project.write_spec(model=model | {"sha256": actual_sha256})
    assert not get_errors(project)
    swap_weights(spec_directory)
    assert "model-hash-mismatch" in get_errors(project)


def test_order_independent_stored_hash_is_accepted(project, spec_directory):
    lines = sorted(f"{hashlib.sha256(text).hexdigest()}\n" for text in (b"10\n", b"20\n"))
    declared = hashlib.sha256("".join(lines).encode()).hexdigest()
    project.write_spec(model={"sha256": declared, "files": ["a.txt", "b.txt"]})
    load_record(project.write_record(), declared)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_crlf_clone_has_same_hashes_and_is_served(project, spec_directory):
    project.write_file("specs/guard.py", "def accepts(x):\n    return x[:, 0] < 2\n")
    project.write_spec(inputs=["x"], model=MODEL_WITH_FILES, guard={"python": "guard.py:accepts"})
    record = project.write_record().relative_to(project.root)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.org")
    for arguments in ("init", "add .", "commit -m all", "clone -c core.autocrlf=true . clone"):
        assert project.run_process(*git, *arguments.split()).returncode == 0
    clone = type(project)(project.root / "clone")
    files = [clone.root / "specs" / name for name in ("adapter.py", "a.txt", "b.txt")]
    assert all(b"\r\n" in path.read_bytes() for path in (*files, clone.root / record))
    load_record(clone.root / record, files, guard="clone/specs/guard.py:accepts")
    original, cloned = (
        json.loads(checkout.write_record().read_bytes()) for checkout in (project, clone)
    )
    for key in ("model_sha256", "spec_sha256", "files", "guard"):
        assert original[key] == cloned[key]


@pytest.mark.parametrize("name", ["test.csv", "a.txt"])
def test_file_modified_and_restored_is_an_error(project, name):
    modify_and_restore = f"""
import os, time
path = directory / {name!r}
original, status = path.read_bytes(), path.stat()
time.sleep(0.02)
for content in (b"", original):
    path.write_bytes(content)
os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
"""
    project.write_file("specs/adapter.py", ADAPTER + modify_and_restore)
    project.write_spec(
        inputs=["x"],
        model=MODEL_WITH_FILES | {"files": ["a.txt", "b.txt", name][: 2 + (name != "a.txt")]},
    )
    assert name in get_errors(project)["file-modified"]


def test_manifest_survives_pickling(project):
    manifest = FileManifest.from_spec(
        load_spec(project.write_spec(inputs=["x"], model=MODEL_WITH_FILES))
    )
    restored = pickle.loads(pickle.dumps(manifest))
    assert restored.compute_hashes() == manifest.compute_hashes()
    assert restored.model_identity == manifest.model_identity
    restored.raise_if_modified()


def test_adding_drift_table_does_not_modify_manifest(project, spec_directory):
    manifest = FileManifest.from_spec(load_spec(project.write_spec()))
    extended = manifest.with_drift_table("test.csv", spec_directory)
    assert extended.list_table_files(DRIFT) == [spec_directory / "test.csv"]
    assert DRIFT not in {*manifest.tables, *manifest.table_sources}
