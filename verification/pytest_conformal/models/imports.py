"""Isolate the modules of each user function, and load them from source instead of bytecode."""

import os
import sys
import sysconfig
import threading
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

PACKAGE_DIRECTORY = Path(__file__).parents[1]
INSTALL_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})
_SCOPE_LOCK = threading.RLock()  # sys.path and sys.modules are global to the process


class SourceOnlyLoader(SourceFileLoader):
    """Ignores bytecode, which Python validates only by source size and mtime in whole seconds."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class ImportScope:
    """A context in which `directory` is first on `sys.path` and user modules are private.

    A user module is executed again even if it was imported elsewhere, so that its file access is
    traced. It keeps its usual name, which pickles and function-level imports depend on.
    Changes that user code makes to `sys.path` or the working directory stay inside the scope.
    """

    def __init__(self, directory: Path) -> None:
        self._search_paths = [str(directory)]
        self._user_module_names: set[str] = set()  # including those loaded outside this scope
        self._other_module_names: list[str] = []
        self._working_directory: Path | None = None
        self._modules: dict[str, ModuleType] = {}

    def __enter__(self) -> None:
        _SCOPE_LOCK.acquire()
        self._outer_sys_path = sys.path
        self._outer_working_directory = Path.cwd()
        if self._working_directory:
            os.chdir(self._working_directory)
        self._outer_modules = self._pop_user_modules()
        sys.modules.update(self._modules)
        # Assign new lists, because another thread may be iterating over the old ones.
        sys.path = [*self._search_paths, *sys.path]
        index = sys.meta_path.index(PathFinder)
        sys.meta_path = [*sys.meta_path[:index], self, *sys.meta_path[index:]]

    def __exit__(self, *exc_info: object) -> None:
        library_paths = []
        if sys.path != [*self._search_paths, *self._outer_sys_path]:
            added_paths = [path for path in sys.path if path not in self._outer_sys_path]
            # Some libraries add directories to sys.path on import, and every scope needs those.
            library_paths = [
                path for path in added_paths if is_library(path) and path not in self._search_paths
            ]
            scope_paths = {*self._search_paths, *added_paths} - set(library_paths)
            self._search_paths = list(dict.fromkeys(p for p in sys.path if p in scope_paths))
        outer_paths = self._outer_sys_path
        sys.path = [*outer_paths, *library_paths] if library_paths else outer_paths
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        self._modules = self._pop_user_modules()
        sys.modules.update(self._outer_modules)
        _SCOPE_LOCK.release()
        if (working_directory := Path.cwd()) != self._outer_working_directory:
            self._working_directory = working_directory
            os.chdir(self._outer_working_directory)

    @property
    def module_files(self) -> dict[str, Path]:
        """The file of each user module that was loaded in this scope, by module name."""
        files = {name: getattr(module, "__file__", None) for name, module in self._modules.items()}
        return {name: Path(file) for name, file in files.items() if file and not is_library(file)}

    def load_module(self, name: str, source: Path) -> ModuleType:
        """Execute `source` as the module `name`, unless this scope has already loaded it."""
        if name in sys.modules:
            if name in self._user_module_names:
                return sys.modules[name]
            self._outer_modules[name] = sys.modules[name]
        loader = SourceOnlyLoader(name, str(source))
        spec = spec_from_file_location(name, source, loader=loader)
        assert spec is not None
        self._user_module_names.add(name)
        module = sys.modules[name] = module_from_spec(spec)
        loader.exec_module(module)
        return module

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Delegate to the later finders, and replace the loader of a user module."""
        later_finders = sys.meta_path[sys.meta_path.index(PathFinder) :]
        finders = (finder for finder in later_finders if hasattr(finder, "find_spec"))
        specs = (finder.find_spec(name, path, target) for finder in finders)
        spec = next(filter(None, specs), None)
        if spec and isinstance(spec.loader, SourceFileLoader) and not is_library(spec.loader.path):
            spec.loader = SourceOnlyLoader(name, spec.loader.path)
        return spec

    def _pop_user_modules(self) -> dict[str, ModuleType]:
        """Remove the user's modules from `sys.modules`, and return them."""
        user_names = self._user_module_names
        modules = {name: sys.modules.pop(name) for name in user_names if name in sys.modules}
        if (loaded_names := list(sys.modules)) == self._other_module_names:
            return modules
        new_names = set(loaded_names).difference(self._other_module_names)
        packages = {name.partition(".")[0] for name in new_names}
        user_packages = {name for name in packages if name in user_names or _is_user_module(name)}
        user_names.update(name for name in new_names if name.partition(".")[0] in user_packages)
        self._other_module_names = [name for name in loaded_names if name not in user_names]
        return modules | {name: sys.modules.pop(name) for name in user_names if name in sys.modules}


def is_library(path: str | Path) -> bool:
    """Test for the standard library or an installed package. An editable install is user code."""
    path = Path(path)
    return bool(
        INSTALL_DIRECTORY_NAMES & {*path.parts} or _find_library_roots() & {path, *path.parents}
    )


@cache
def _find_library_roots() -> frozenset[Path]:
    stdlib_directory = Path(sysconfig.get_path("stdlib"))
    roots = {PACKAGE_DIRECTORY, stdlib_directory, stdlib_directory.with_name("DLLs")}
    for directory in map(Path, sys.path):
        if INSTALL_DIRECTORY_NAMES.isdisjoint(directory.parts):  # from `pip install --target`
            for record_path in directory.glob("*.dist-info/RECORD"):
                lines = record_path.read_text(encoding="utf-8").splitlines()
                names = {line.split(",")[0].split("/")[0] for line in lines} - {"", ".", ".."}
                roots |= {directory / name for name in names}
    return frozenset(roots | {root.resolve() for root in roots})


def _is_user_module(name: str) -> bool:
    module = sys.modules.get(name)
    if name in ("__main__", "__mp_main__") or not issubclass(type(module), ModuleType):
        return False
    namespace = object.__getattribute__(module, "__dict__")  # getattr would load a lazy module
    file = namespace.get("__file__")
    paths = [file] if file else list(namespace.get("__path__", ()))
    return bool(paths) and all(Path(path).is_absolute() and not is_library(path) for path in paths)
