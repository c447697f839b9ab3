"""The packages that the generated CI job installs for a spec."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distribution

from pytest_conformal.io.remote import RemotePath, TablePath
from pytest_conformal.io.tables import find_table_extra
from pytest_conformal.io.urls import get_url_extra
from pytest_conformal.plugin.discovery import GATE_DIRECTORY

_WHEEL_PATTERN = f"{GATE_DIRECTORY}/vendor/pytest_conformal-*.whl"


@dataclass(frozen=True)
class JobDependencies:
    extras: list[str]
    index_pins: list[str]  # `name==version` of the model's packages that came from an index
    # Installed from a path or URL. On PyPI, the same name may belong to an unrelated package.
    direct_packages: list[str]

    def format_install_command(self) -> str:
        wheel = _WHEEL_PATTERN
        if self.extras:  # the shell would read `[extras]` as part of the glob
            wheel = f'"$(echo {wheel})[{",".join(self.extras)}]"'
        return " ".join(["python -m pip install", wheel, *map(shlex.quote, self.index_pins)])


def find_job_dependencies(
    model_kind: str, model_packages: Mapping[str, str], table_paths: Sequence[TablePath]
) -> JobDependencies:
    """`model_packages` maps each distribution that the model imports to its version."""
    extras = {extra for path in table_paths if (extra := find_table_extra(path))}
    extras |= {get_url_extra(path.url) for path in table_paths if isinstance(path, RemotePath)}
    if model_kind == "onnx":
        return JobDependencies(sorted({*extras, "onnx"}), [], [])
    direct_packages = [
        name for name in model_packages if distribution(name).read_text("direct_url.json")
    ]
    pins = [
        f"{name}=={version.partition('+')[0]}"  # PyPI has no local versions, such as 2.0+cpu
        for name, version in model_packages.items()
        if name not in direct_packages
    ]
    return JobDependencies(sorted(extras), pins, direct_packages)
