"""Print pip constraints that pin each dependency to its lower bound in pyproject.toml."""

import re
import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    if requirement.startswith(f"{project['name']}["):  # an extra that includes other extras
        continue
    if not (bound := re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement)):
        raise SystemExit(f"{requirement} has no lower bound.")
    print(f"{bound[1]}=={bound[2]}")
