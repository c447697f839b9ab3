"""Selection by command-line arguments, as opposed to deselection by a hook or an ini option."""

import re
from fnmatch import fnmatch
from pathlib import Path

import pytest

from pytest_conformal.io.files import make_absolute
from pytest_conformal.plugin.discovery import SPECS_DIRECTORY, is_in_specs_directory, resolve_parent

_OPTION_PATTERNS = {
    "keyword": r"-[a-z]*k",
    "markexpr": r"-[a-z]*m",
    "deselect": r"--deselect",
    "lf": r"--lf|--last-failed",
    "stepwise": r"--sw|--stepwise",
    "ignore": r"--ignore(=|$)",
    "ignore_glob": r"--ignore-glob",
}
_LISTING_OPTIONS = ("collectonly", "showfixtures", "show_fixtures_per_test", "cacheshow")


def is_listing_only(config: pytest.Config) -> bool:
    """Whether the session runs no test, and so must not invalidate the previous results."""
    options = vars(config.option) | vars(config.known_args_namespace)
    return any(options.get(name) for name in _LISTING_OPTIONS)


def has_deselect_option(config: pytest.Config) -> bool:
    options = (name for name in _OPTION_PATTERNS if not name.startswith("ignore"))
    return any(_is_on_command_line(option, config) for option in options)


def has_specs_argument(config: pytest.Config) -> bool:
    paths = (_to_absolute_path(argument, config) for argument in config.args)
    return any(
        path.name == SPECS_DIRECTORY or is_in_specs_directory(path, config) for path in paths
    )


def is_partially_selected(spec_path: Path, config: pytest.Config) -> bool:
    """Whether `--lf` or a node id limits collection to a part of `spec_path`."""
    paths_with_node_id = (
        resolve_parent(_to_absolute_path(argument.partition("::")[0], config))
        for argument in config.args
        if "::" in argument
    )
    return _is_on_command_line("lf", config) or spec_path in paths_with_node_id


def is_ignored(path: Path, config: pytest.Config) -> bool:
    """Whether `--ignore` or `--ignore-glob` on the command line matches `path`."""
    patterns = config.option.ignore_glob if _is_on_command_line("ignore_glob", config) else ()
    prefixes = config.option.ignore if _is_on_command_line("ignore", config) else ()
    if any(path.is_relative_to(_to_absolute_path(prefix, config)) for prefix in prefixes):
        return True
    return any(
        fnmatch(str(candidate), str(_to_absolute_path(pattern, config)))
        for pattern in patterns
        for candidate in (path, *path.parents)
    )


def is_requested(path: Path, config: pytest.Config) -> bool:
    """Whether an argument includes `path`. pytest also visits the siblings of a file argument."""
    return any(path.is_relative_to(_to_absolute_path(argument, config)) for argument in config.args)


def _is_on_command_line(option: str, config: pytest.Config) -> bool:
    """`addopts` does not count: a selection there would let CI pass without an explicit request."""
    arguments = map(str, config.invocation_params.args)
    is_present = any(re.match(_OPTION_PATTERNS[option], argument) for argument in arguments)
    return is_present and bool(config.getoption(option, None))


def _to_absolute_path(argument: str, config: pytest.Config) -> Path:
    return make_absolute(config.invocation_params.dir / argument)
