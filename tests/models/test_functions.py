import importlib
import os
import py_compile
import sys
from pathlib import Path

import numpy as np
import pytest

from models.named_inputs import to_named_inputs
from pytest_conformal.models.functions import find_function_source, load_function
from pytest_conformal.models.guards import build_guard
from pytest_conformal.models.outputs import OutputLayout
from pytest_conformal.models.python_model import build_function_predictor
from support import raises_code

X = np.arange(40.0).reshape(20, 2)
TWO_OUTPUTS = OutputLayout(("a", "b"))


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, text):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def load_adapter(body):
    write_file(
        "adapter.py", f"import numpy as np\nbuffer = np.zeros((20, 2))\ndef f(x):\n    {body}\n"
    )
    return load_function("adapter.py:f", Path.cwd())


def test_adapters_have_isolated_modules_and_working_directories():
    adapter = """
import os, pickle, sys
os.chdir(os.path.dirname(__file__))
sys.path.insert(0, os.path.abspath("src"))
import sibling
class Weights: pass
def f():
    import late.part, deep
    pickle.loads(pickle.dumps(Weights()))
    return sibling.name + late.part.name + deep.name + open("name").read()
"""
    initial_state = list(sys.path), list(sys.meta_path), Path.cwd()
    for name in "ab":
        write_file(f"{name}/adapter.py", adapter)
        write_file(f"{name}/name", name)
        for module in ("sibling", "late/part", "src/deep"):
            write_file(f"{name}/{module}.py", f"name = {name!r}")
    a, b = (load_function(f"{name}/adapter.py:f", Path.cwd()) for name in "ab")
    assert [a(), b(), a()] == ["aaaa", "bbbb", "aaaa"]
    assert (sys.path, sys.meta_path, Path.cwd()) == initial_state
    assert not {"adapter", "sibling", "late", "late.part", "deep"} & set(sys.modules)


def test_module_imported_elsewhere_does_not_shadow_sibling(monkeypatch):
    monkeypatch.syspath_prepend(write_file("other/sibling.py", "n = 1").parent)
    monkeypatch.setitem(sys.modules, "sibling", None)
    del sys.modules["sibling"]
    outer_module = importlib.import_module("sibling")
    write_file("sibling.py", "n = 2")
    assert load_adapter("import sibling; return sibling.n")(None) == 2
    assert sys.modules["sibling"] is outer_module


@pytest.mark.parametrize("reference", ["pkg/mod.py:f", "pkg.mod:f"])
def test_stale_bytecode_is_ignored(reference):
    write_file("pkg/__init__.py", "")
    path = write_file("pkg/mod.py", "def f(): return 1")
    py_compile.compile(path)
    mtime_ns = path.stat().st_mtime_ns
    path.write_text("def f(): return 2")
    os.utime(path, ns=(mtime_ns, mtime_ns))
    assert load_function(reference, Path.cwd())() == 2


def test_installed_module_is_found_without_executing_it(monkeypatch):
    write_file("site/surrogate/__init__.py", "open('ran', 'w').close(); n = 3")
    source = write_file("site/surrogate/net.py", "from . import n\ndef f(): return n")
    monkeypatch.syspath_prepend(source.parents[1])
    assert find_function_source("surrogate.net:f", Path.cwd()) == source
    assert not Path("ran").exists()
    assert load_function("surrogate.net:f", Path.cwd())() == 3


@pytest.mark.parametrize(
    ("reference", "source", "code", "pattern"),
    [
        ("adapter.py", "", "function-invalid-reference", "'adapter.py'"),
        ("adaptor.py:f", "", "file-not-found", "adaptor.py.*'adapter.py'"),
        ("no.such:f", "", "function-module-not-found", "'no.such'"),
        ("adapter.py:predit", "def predict(): pass", "function-not-found", "'predit'.*'predict'"),
        ("adapter.py:f", "f = 1", "function-not-callable", "^adapter.py:f .*int"),
    ],
)
def test_invalid_reference_raises(reference, source, code, pattern):
    write_file("adapter.py", source)
    with raises_code(code) as error:
        load_function(reference, Path.cwd())
    error.match(pattern)


@pytest.mark.parametrize(
    ("source", "line", "pattern"),
    [
        ("\ndef f(:", 2, "SyntaxError"),
        ("import no_such_library", 1, "ModuleNotFoundError.*no_such_library.*Install"),
        ("def f():\n    raise SystemExit(0)", 2, "SystemExit"),
        ("import pytest\ndef f(): pytest.skip()", 2, "Skipped"),
        ("import json\ndef f(): json.loads('')", 2, "JSONDecodeError"),
    ],
)
def test_exception_in_user_code_reports_file_and_line(source, line, pattern):
    write_file("adapter.py", source)
    with raises_code("function-raised") as error:
        load_function("adapter.py:f", Path.cwd())()
    error.match(f"^adapter.py:{line}: .*{pattern}")


@pytest.mark.parametrize(
    "body",
    [
        "return x",
        "return x.astype('f4').squeeze()",
        "return x.astype(int).tolist()",
        "return {'b': x[:, 1:], 'A': x[:, 0], 'other': None}",
        "import pandas; return pandas.DataFrame({'b': x[:, 1], 'a': x[:, 0]})",
        "import pandas; return pandas.DataFrame(x)",
        "import collections; return collections.namedtuple('R', 'b a')(x[:, 1], x[:, 0])",
        "y = x.copy(); x[:] = 0; return y",
        "buffer[: len(x)] = x; return buffer[: len(x)]",
    ],
)
def test_supported_result_formats(body):
    predictor, x = build_function_predictor(load_adapter(body), TWO_OUTPUTS), X.copy()
    batch, single_row = (
        predictor.predict(to_named_inputs(x)),
        predictor.predict(to_named_inputs(x[3:4])),
    )
    assert np.array_equal(x, X)
    assert np.array_equal(np.column_stack([batch["a"], batch["b"]]), X)
    assert (single_row["a"].tolist(), single_row["b"].tolist(), single_row["a"].dtype) == (
        [6],
        [7],
        "float64",
    )


def test_optional_extras_and_masked_arrays():
    layout = OutputLayout(("a",), ("a_std", "a_lower"), frozenset({"a_lower"}))
    predictor = build_function_predictor(
        load_adapter("return {'a': x[:, 0], 'a_std': x[:, 1]}"), layout
    )
    assert predictor.predict(to_named_inputs(X)).keys() == {"a", "a_std"}
    with raises_code("model-unnamed-result") as error:
        build_function_predictor(load_adapter("return x"), layout).predict(to_named_inputs(X))
    error.match("'a_std'")
    predictor = build_function_predictor(
        load_adapter("return np.ma.masked_equal(x[:, 0], 0)"), OutputLayout(("a",))
    )
    np.testing.assert_array_equal(predictor.predict(to_named_inputs(X[:2]))["a"], [np.nan, 2])


@pytest.mark.parametrize(
    ("body", "code", "pattern"),
    [
        ("pass", "function-non-numeric-result", "None"),
        ("return x.T", "model-row-count", r"\(2, 20\).* 20 rows"),
        ("return x[:, 0]", "model-output-shape", "1 value.* 2 output"),
        ("return x[:, 0], x[:, 1]", "model-tuple-result", "tuple"),
        ("return x + 1j", "function-non-numeric-result", "complex128"),
        ("return {'a': x[:, 0], 'bb': x[:, 1]}", "model-missing-output", "'b'.*'bb'"),
        ("return {'a': x, 'b': x}", "model-output-shape", "2 value.* 1 output"),
        ("return x + np.random.default_rng().random(x.shape)", "model-nondeterministic", " a "),
        ("return x - x.mean(axis=0)", "model-batch-dependent", " a "),
        ("return np.sort(x, axis=0)", "model-batch-dependent", " a "),
    ],
)
def test_invalid_result_raises(body, code, pattern):
    with raises_code(code) as error:
        build_function_predictor(load_adapter(body), TWO_OUTPUTS).predict(to_named_inputs(X))
    error.match(f"adapter.py:f .*{pattern}")


def test_batch_dependent_rounding_is_tolerated():
    build_function_predictor(load_adapter("return x * (1 + 1e-7 * len(x))"), TWO_OUTPUTS).predict(
        to_named_inputs(X)
    )


@pytest.mark.parametrize("body", ["x -= 9; return x[:, 0] < 0", "return (x[:, :1] < 9) * 1.0"])
def test_guard_returns_mask_and_cannot_modify_inputs(body):
    x = X.copy()
    assert build_guard(load_adapter(body))(to_named_inputs(x)).tolist() == [True] * 5 + [False] * 15
    assert np.array_equal(x, X)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("return True", "guard-result-shape"),
        ("return x > 0", "guard-result-shape"),
        ("return x[:, 0] / 40", "guard-non-boolean"),
        ("pass", "function-non-numeric-result"),
    ],
)
def test_guard_must_return_one_boolean_per_row(body, code):
    with raises_code(code) as error:
        build_guard(load_adapter(body))(to_named_inputs(X))
    error.match(r"^adapter\.py:f ")
