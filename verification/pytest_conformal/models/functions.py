"""Load a user function from a reference: `adapter.py:predict` or `package.module:function`."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pytest_conformal.errors import InputError, suggest_name
from pytest_conformal.io.files import format_path, read_file_prefix
from pytest_conformal.models.dependencies import Dependencies, FileAccessTracer
from pytest_conformal.models.imports import ImportScope, is_library


class UserCode:
    """Runs the code of `source` in its import scope, and reports exceptions by file and line."""

    def __init__(self, source: Path, name: str, directory: Path, trace_files: bool = True) -> None:
        self.source = source
        self._name = name
        self._scope = ImportScope(directory)
        self._tracer = FileAccessTracer(directory)
        self._trace_files = trace_files

    @property
    def dependencies(self) -> Dependencies:
        """The files read and packages imported so far. The first file is `source`."""
        return self._tracer.collect_dependencies(self.source, self._scope.module_files)

    def record_import(self, module_name: str) -> None:
        self._tracer.record_import(module_name)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            with self._scope:
                if self._trace_files:
                    return self._tracer.call(function, *args, **kwargs)
                return function(*args, **kwargs)
        except KeyboardInterrupt, _FunctionLookupError:
            raise
        except BaseException as error:  # sys.exit() and pytest.skip() must not end a gate silently
            code = error.code if isinstance(error, InputError) else "function-raised"
            raise InputError(self._format_exception(error), code=code) from error

    def _format_exception(self, error: BaseException) -> str:
        frames = [
            (Path(frame.filename), frame.lineno)
            for frame in traceback.extract_tb(error.__traceback__)
        ]
        if isinstance(error, SyntaxError) and error.filename:
            frames.append((Path(error.filename), error.lineno))
        locations = [f"{format_path(path)}:{line}" for path, line in frames if _is_user_file(path)]
        hint = "Fix the function or the files that it reads."
        if isinstance(error, InputError):  # from the closed loop's predictor, with its own hint
            hint = ""
        elif isinstance(error, ModuleNotFoundError):
            hint = "Install it in the environment that runs pytest."
        elif isinstance(error, FileNotFoundError):
            hint = "Build paths from Path(__file__).parent, not from the working directory."
        return (
            f"{locations[-1] if locations else format_path(self.source)}: '{self._name}' failed "
            f"with {type(error).__name__}: {str(error).rstrip('.')}. {hint}"
        ).rstrip()


class UserFunction(UserCode):
    def __init__(
        self, source: Path, name: str, module_name: str | None, directory: Path, trace_files: bool
    ) -> None:
        super().__init__(source, name, directory, trace_files)
        self._function: Callable[..., Any] = self.run(self._import_function, module_name)

    def __call__(self, *args: Any) -> Any:
        return self.run(self._function, *args)

    def __str__(self) -> str:
        return f"{format_path(self.source)}:{self._name}"

    def _import_function(self, module_name: str | None) -> Any:
        if module_name is None:
            stem = self.source.stem
            has_conflict = stem in sys.modules or stem in sys.stdlib_module_names
            module_name = f"_conformal_{stem}" if has_conflict else stem
        elif package_name := module_name.rpartition(".")[0]:
            importlib.import_module(package_name)
        target: Any = self._scope.load_module(module_name, self.source)
        for attribute in self._name.split("."):
            if not hasattr(target, attribute):
                members = getattr(target, "__dict__", {})
                candidates = (name for name, value in members.items() if callable(value))
                hint = suggest_name(attribute, candidates) or "Define it in that file."
                raise _FunctionLookupError(
                    f"{format_path(self.source)} does not define '{self._name}'. {hint}",
                    code="function-not-found",
                )
            target = getattr(target, attribute)
        if not callable(target):
            raise _FunctionLookupError(
                f"{self} has type {type(target).__name__}, which is not callable. Name a function.",
                code="function-not-callable",
            )
        return target


class _FunctionLookupError(InputError):
    """Has a complete message, so `UserCode.run` does not wrap it as an error of user code."""


def load_function(reference: str, directory: Path, *, trace_files: bool = True) -> UserFunction:
    """Execute the function's module from source. `directory` is the spec's directory.

    Tracing installs an audit hook that cannot be removed, so serving sets `trace_files=False`.
    """
    source = find_function_source(reference, directory)
    module_reference, name = _parse_reference(reference)
    if module_reference.endswith(".py"):
        return UserFunction(source, name, None, source.parent, trace_files)
    return UserFunction(source, name, module_reference, directory.resolve(), trace_files)


def find_function_source(reference: str, directory: Path) -> Path:
    """Return the file that defines the function, without executing any user code."""
    module_reference, _ = _parse_reference(reference)
    if module_reference.endswith(".py"):
        source = directory / module_reference
    else:
        source = _find_module_source(module_reference, directory)
    read_file_prefix(source)  # raises if the file is missing or unreadable
    return source.parent.resolve() / source.name


def _is_user_file(path: Path) -> bool:
    return path.is_absolute() and not is_library(path)


def _parse_reference(reference: str) -> tuple[str, str]:
    module_reference, _, name = (part.strip() for part in reference.rpartition(":"))
    is_module = module_reference.endswith(".py") or _is_dotted_name(module_reference)
    if not (is_module and _is_dotted_name(name)):
        raise InputError(
            f"'{reference}' is not a function reference. "
            "Write adapter.py:predict or package.module:function.",
            code="function-invalid-reference",
        )
    return module_reference, name


def _is_dotted_name(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def _find_module_source(module_name: str, directory: Path) -> Path:
    top_level, *submodules = module_name.split(".")
    importlib.invalidate_caches()
    spec = PathFinder.find_spec(top_level, [str(directory.resolve())])
    if spec is None or spec.origin is None:  # a namespace package has the lowest priority
        spec = (None if top_level == "__main__" else importlib.util.find_spec(top_level)) or spec
    search_paths = [Path(path) for path in spec.submodule_search_locations or ()] if spec else []
    source = Path(spec.origin) if spec and spec.origin else None
    for submodule in submodules:
        # importlib would execute the package in order to search it.
        file_names = (f"{submodule}/__init__.py", f"{submodule}.py")
        candidates = [path / name for path in search_paths for name in file_names]
        source = next((candidate for candidate in candidates if candidate.is_file()), None)
        search_paths = [path / submodule for path in search_paths]
    if source is None or source.suffix != ".py":
        raise InputError(
            f"No Python source for the module '{module_name}' was found in "
            f"{format_path(directory)} or among the installed packages. "
            "Install its package, or name a file, as in adapter.py:predict.",
            code="function-module-not-found",
        )
    return source
