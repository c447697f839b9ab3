"""Every diagnostic code in the package has a test that follows its hint, or a stated exemption."""

import ast
import re
from pathlib import Path

from support import REPOSITORY

# These are formatted from parts, so no string literal in the package spells them.
FORMATTED_CODES = {
    *(f"width-{kind}" for kind in ("outputs-swapped", "wrong-units", "std-wrong-units")),
    *(f"{check}-unproved" for check in ("bounds", "robustness")),
    *(f"{check}-proof-unsupported" for check in ("bounds", "robustness")),
}
EXEMPT_CODES_BY_REASON = {
    "It is a verdict, not a code.": {"no-interval"},
    "Its case does not reject the spec.": {
        "bounds-proved",
        "coverage-measured",
        "guard-not-probed",
        "guard-rejects-invalid",
        "regression-new-output",
        "regression-spec-changed",
        "regression-spec-unchanged",
        "robustness-proved",
    },
    "The spec states that there is no interval, so there is nothing to fix.": {
        "drift-no-interval",
        "export-no-interval",
        "monitor-no-interval",
        "select-no-interval",
        "serving-no-interval",
    },
    "It reports a defect in this package, which no input is known to cause.": {
        "exact-rank-mismatch",
        "export-mismatch",
        "export-never-served",
        "internal-error",
    },
    "Its hint installs or downloads something.": {
        "file-lfs-pointer",
        "missing-extra",
        "record-newer-format",
    },
    "Its hint is to repair a server or a network.": {"url-request-failed"},
    "Permissions do not apply to root, which runs the tests in containers.": {
        "file-permission-denied"
    },
}
EXEMPT_CODES = set().union(*EXEMPT_CODES_BY_REASON.values())


def parse_nodes(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]


def collect_hyphenated_literals(nodes):
    values = (node.value for node in nodes if isinstance(node, ast.Constant))
    return {v for v in values if isinstance(v, str) and re.fullmatch(r"[a-z]+(-[a-z]+)+", v)}


def iter_code_nodes(node):
    """Yield the nodes of the expression that `node` passes or assigns as a code, if it does."""
    match node:
        case (
            ast.keyword("code", value)
            | ast.Assign([ast.Name("code")], value)
            | ast.Call(ast.Name("Diagnostic"), [value, *_])
        ):
            yield from ast.walk(value)


def collect_package_codes():
    """A code may also be a positional argument, so every literal with a code's prefix counts."""
    nodes = parse_nodes((REPOSITORY / "verification" / "pytest_conformal").rglob("*.py"))
    named_codes = collect_hyphenated_literals(n for node in nodes for n in iter_code_nodes(node))
    prefixes = tuple({code.partition("-")[0] + "-" for code in named_codes})
    codes = {
        literal for literal in collect_hyphenated_literals(nodes) if literal.startswith(prefixes)
    }
    return {code for code in codes if not code.endswith("-pass")} | FORMATTED_CODES


def collect_tested_codes():
    return collect_hyphenated_literals(parse_nodes(Path(__file__).parent.glob("test_*_hints.py")))


def test_every_code_is_tested_or_exempt():
    codes, tested_codes = collect_package_codes(), collect_tested_codes()
    assert sorted(codes - tested_codes - EXEMPT_CODES) == [], "Add a Scenario for each code."
    assert sorted(EXEMPT_CODES - (codes - tested_codes)) == [], "Remove these stale exemptions."
