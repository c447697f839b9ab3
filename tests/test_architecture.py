"""The dependencies between packages, and the boundaries that keep data flowing one way."""

import ast
import subprocess
import sys

import pytest

from pytest_conformal.checks.runner import CHECKS
from pytest_conformal.conformal.scores import CONFORMITY_SCORES
from support import REPOSITORY

PACKAGE = REPOSITORY / "verification" / "pytest_conformal"
SHARED_MODULES = {
    "arrays",
    "errors",
    "categories",
    "category_arrays",
    "progress",
    "ragged_arrays",
    "mapped_arrays",
}
BELOW_SCAN = {"conformal", "io", "records", "resources", "spec", "stats", "surrogate"}
ALLOWED_IMPORTS = {
    "stats": set(),
    "proofs": set(),
    "io": {"models"},
    "models": {"io"},
    "spec": {"conformal", "io", "stats"},
    "conformal": {"stats"},
    "surrogate": {"conformal", "models", "resources", "spec"},
    "scan": BELOW_SCAN,
    "coverage": BELOW_SCAN | {"scan", "output_mismatch"},
    "plots": BELOW_SCAN | {"scan", "coverage"},
    "search": BELOW_SCAN | {"scan", "models", "proofs"},
    "checks": BELOW_SCAN | {"scan", "coverage", "search", "output_mismatch", "record_diff"},
    "records": {"conformal", "io", "serving"},
    "serving": {"conformal", "io", "models", "records"},
    "report": {"conformal", "records"},
}


def iter_nodes(path):
    return ast.walk(ast.parse(path.read_bytes()))


def iter_imports(path):
    """Yield each imported name, split at its dots."""
    for node in iter_nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_package_imports_only_lower_layers(package):
    names = [name for path in (PACKAGE / package).rglob("*.py") for name in iter_imports(path)]
    internal = {name[1] for name in names if name[0] == "pytest_conformal"}
    assert names
    assert internal <= ALLOWED_IMPORTS[package] | SHARED_MODULES | {package}
    assert not [name for name in names if name[0] in ("pytest", "_pytest")]


def test_one_module_imports_mapie():
    paths = PACKAGE.rglob("*.py")
    importers = [p.name for p in paths if any(name[0] == "mapie" for name in iter_imports(p))]
    assert importers == ["mapie_quantile.py"]


def test_checks_do_not_import_each_other():
    modules = {check.__name__.rpartition(".")[2] for check in CHECKS}
    for module in modules:
        names = iter_imports(PACKAGE / "checks" / f"{module}.py")
        assert not modules & {n[2] for n in names if n[:2] == ["pytest_conformal", "checks"]}


def test_no_module_compares_a_score_name():
    comparisons = [
        f"{path.name}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        for node in iter_nodes(path)
        if isinstance(node, ast.Compare | ast.MatchValue)
        and any(
            isinstance(n, ast.Constant) and n.value in CONFORMITY_SCORES for n in ast.walk(node)
        )
    ]
    assert comparisons == []


@pytest.mark.parametrize("package", ["checks", "coverage", "plots", "report"])
def test_stages_after_scan_do_not_call_user_code(package):
    calls = [
        f"{path.name}:{node.lineno}"
        for path in (PACKAGE / package).rglob("*.py")
        for node in iter_nodes(path)
        if isinstance(node, ast.Attribute)
        and node.attr in ("predict", "load_function", "compute_guard_mask", "compute_accepted_mask")
    ]
    assert calls == []


def test_serving_imports_neither_pytest_nor_mapie(project):
    project.write_valid_tables(row_count=200)
    project.write_spec()
    script = (
        "import sys; from pytest_conformal import load_record;"
        "load_record(sys.argv[1], 'ab' * 32).interval('y', [1.0]); print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, project.write_record()]
    modules = set(subprocess.check_output(command, text=True).split())
    heavy = {"pytest", "_pytest", "mapie", "sklearn", "scipy", "pydantic", "pyarrow", "onnxruntime"}
    assert "numpy" in modules
    assert not heavy & modules
