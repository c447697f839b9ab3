import importlib
import sys
import threading
from importlib.metadata import version
from pathlib import Path

import joblib
import numpy as np
import pytest

from pytest_conformal.io.hashes import compute_file_sha256
from pytest_conformal.models.functions import load_function
from pytest_conformal.models.outputs import OutputLayout
from pytest_conformal.models.python_model import load_joblib_predictor


@pytest.fixture(autouse=True)
def _change_to_project_root(project, monkeypatch):
    monkeypatch.chdir(project.root)
    project.write_file("w.txt", "2")


def get_relative_paths(dependencies):
    return {path.resolve().relative_to(Path.cwd()).as_posix() for path in dependencies.files}


def trace_call(project, source):
    project.write_file("m/adapter.py", source)
    function = load_function("m/adapter.py:f", project.root)
    function()
    return function.dependencies


@pytest.mark.parametrize(
    "source",
    [
        "w = open('w.txt').read()\nf = int",
        "import numpy\ndef f(): numpy.loadtxt('w.txt')",
        "import os\ndef f(): os.close(os.open(b'w.txt', os.O_RDWR))",
        "import shutil\ndef f(): shutil.copy('w.txt', 'copy'); open('copy').read()",
        "import sqlite3\ndef f(): sqlite3.connect('w.txt').close()",
        "from concurrent.futures import ThreadPoolExecutor as T\n"
        "def f(): T().submit(open, 'w.txt').result().close()",
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_read_file_is_traced(project, source):
    assert get_relative_paths(trace_call(project, source)) == {"m/adapter.py", "w.txt"}


@pytest.mark.parametrize(
    "body",
    [
        "os.path.exists('/proc/cpuinfo') and Path('/proc/cpuinfo').read_text()",
        "Path('log').open('a').close()",
        "Path('a').write_text('1'); os.rename('a', 'b'); Path('b').read_text()",
        "subprocess.run('sleep 0.02; echo 1 > out', shell=True); Path('out').read_text()",
        "import linecache; linecache.getline('w.txt', 1)",
        "from sklearn.datasets import load_iris; load_iris()",
    ],
)
def test_system_library_and_generated_files_are_ignored(project, body):
    source = f"import os, subprocess\nfrom pathlib import Path\ndef f():\n    {body}"
    assert get_relative_paths(trace_call(project, source)) == {"m/adapter.py"}


def test_reads_by_this_package_in_other_threads_are_ignored(project):
    project.write_file("adapter.py", "def f(thread): thread.start(); thread.join()")
    function = load_function("adapter.py:f", project.root)
    function(threading.Thread(target=compute_file_sha256, args=[Path("w.txt")]))
    assert get_relative_paths(function.dependencies) == {"adapter.py"}


@pytest.fixture
def package(project, monkeypatch):
    """A package that is on `sys.path`, like an editable install, and already imported."""
    project.write_file("src/user_package/__init__.py", "import numpy\nw = numpy.loadtxt('w.txt')")
    project.write_file("src/user_package/unused.py", "import yaml")
    source = "from . import w\nclass Net:\n    def predict(self, x): return w * x['u']"
    project.write_file("src/user_package/net.py", source)
    monkeypatch.syspath_prepend(project.root / "src")
    importlib.import_module("user_package.unused")
    yield importlib.import_module("user_package.net")
    for name in ("user_package", "user_package.net", "user_package.unused"):
        del sys.modules[name]


PACKAGE_FILES = {"src/user_package/__init__.py", "src/user_package/net.py", "w.txt"}


def test_previously_imported_package_is_traced(project, package):
    dependencies = trace_call(project, "import json\ndef f(): import user_package.net")
    assert get_relative_paths(dependencies) == {"m/adapter.py", *PACKAGE_FILES}
    assert dependencies.packages == {"numpy": np.__version__}
    assert sys.modules["user_package.net"] is package


def test_modules_of_unpickled_classes_are_traced(package):
    from sklearn.linear_model import Ridge

    net = package.Net()
    net.estimator = Ridge()
    joblib.dump(net, "net.joblib")
    predictor = load_joblib_predictor(Path("net.joblib"), OutputLayout(("y",)))
    assert predictor.predict({"u": np.array([3.0])}) == {"y": 6}
    assert get_relative_paths(predictor.dependencies) == {"net.joblib", *PACKAGE_FILES}
    assert predictor.dependencies.packages["scikit-learn"] == version("scikit-learn")


def test_module_loaded_from_bytecode_is_reported_as_its_source(project):
    project.write_file("other/part.py", "n = 1")
    source = (
        "from importlib.util import *\nspec = spec_from_file_location('part', 'other/part.py')\n"
        "def f(): spec.loader.exec_module(module_from_spec(spec))"
    )
    for _ in ("compiled", "from bytecode"):
        assert get_relative_paths(trace_call(project, source)) == {"m/adapter.py", "other/part.py"}
