"""The hints for a guard, a derived output, a search and a closed-loop simulation."""

import numpy as np

from hints.scenarios import (
    NO_INTERVAL,
    UNIT_DOMAIN,
    VALID_SPEC,
    Scenario,
    assert_fix_succeeds,
    make_model,
    make_tables,
    parametrize_fixes,
)


def make_guard(expression):
    return {
        "./guard.py": f"def accepts(x): return {expression}",
        "guard.python": "guard.py:accepts",
    }


def make_derived(expression):
    source = f"import numpy as np\ndef compute(columns): return {expression}"
    return {"./derived.py": source, "outputs.z.derived": "derived.py:compute"}


def make_simulation(expression):
    return {"./simulation.py": f"def simulate(predict): return {expression}"}


def make_reference(text):
    return {"./reference.json": text}


VALID_GUARD = make_guard("(0 <= x[:, 0]) & (x[:, 0] <= 1)")
VALID_SIMULATION = make_simulation("{'total': predict([[0.5]]).sum()}")
VALID_REFERENCE = make_reference('{"total": 25}')
LOOP = (
    VALID_SIMULATION
    | VALID_REFERENCE
    | {
        "closed_loop": {
            "python": "simulation.py:simulate",
            "reference": "reference.json",
            "tolerances": {"total": 5},
            "draws": 2,
        }
    }
)
GUARDED_LOOP = (
    LOOP
    | {"guard.box.x": [0, 0.9]}
    | make_simulation("{'total': predict([[0.05], [0.95]]).mean()}")
)
WIDE_INPUTS = (
    make_tables("npz", field=lambda t: np.zeros((len(t.x), 2_001), np.int8))
    | make_model("10 + 30 * x['x']")
    | {"inputs": ["x", "field"], "model.takes": "dict"}
)
CATEGORY_DOMAIN = (
    make_tables(kind="a")
    | make_model("10 + 30 * x[:, 0].astype(float)")
    | UNIT_DOMAIN
    | {"inputs.kind.type": "category", "outputs.y.bounds": [0, 50]}
)

SCENARIOS = [
    Scenario(
        "guard-result-shape",
        make_guard("(x >= 0).all()"),
        {"one boolean for each row": VALID_GUARD},
    ),
    Scenario(
        "guard-non-boolean",
        make_guard("abs(x[:, 0] - 0.5)"),
        {"compare a score": make_guard("abs(x[:, 0] - 0.5) <= 0.5")},
    ),
    Scenario(
        "guard-probe-error",
        UNIT_DOMAIN | make_guard("[int(value) == 0 for value in x[:, 0]]"),
        {"must exclude": VALID_GUARD},
    ),
    Scenario(
        "derived-result-shape",
        make_derived("columns['y'].sum()"),
        {"one value for each row": make_derived("2 * columns['y']")},
    ),
    Scenario(
        "derived-non-finite-result",
        make_derived("np.where(columns['x'] > 0.9, np.nan, 2 * columns['y'])"),
        {
            "Fix the `derived` function": make_derived("2 * columns['y']"),
            "a `guard`": {"guard.box.x": [0, 0.9]},
        },
    ),
    Scenario(
        "domain-all-excluded",
        NO_INTERVAL
        | {
            "domain.x": [2, 3],
            "guard.box.x": [0, 1],
            "outputs.y.bounds": [0, 200],
            "search.budget": 1_000,
        },
        {"Widen the guard": {"guard.box.x": [0, 3]}, "set `domain`": {"domain.x": [0, 1]}},
    ),
    Scenario(
        "domain-no-categories",
        CATEGORY_DOMAIN | NO_INTERVAL,
        {
            "remove `domain`": {"domain": None, "outputs.y.bounds": None},
            "`calibration` and `splits`": {"no_interval": None}
            | {key: VALID_SPEC[key] for key in ("calibration", "splits")},
        },
    ),
    Scenario(
        "domain-too-many-dimensions",
        WIDE_INPUTS | {"domain": {"x": [0, 1], "field": [0, 1]}},
        {"Replace `domain` with a `guard`": {"domain": None, "guard.box": {"x": [0, 1]}}},
    ),
    Scenario(
        "closed-loop-model-unused",
        LOOP | make_simulation("{'total': 25}"),
        {"Call its argument": VALID_SIMULATION},
    ),
    Scenario(
        "closed-loop-input-shape",
        LOOP | make_simulation("{'total': predict([0.4, 0.6]).mean()}"),
        {"(rows, 1)": make_simulation("{'total': predict([[0.4], [0.6]]).mean()}")},
    ),
    Scenario(
        "closed-loop-no-fallback",
        GUARDED_LOOP,
        {
            "Set `guard.fallback`": {"guard.fallback.python": "model.py:predict"},
            "widen": {"guard.box.x": [0, 1]},
        },
    ),
    Scenario(
        "closed-loop-result-not-mapping",
        LOOP | make_simulation("predict([[0.5]]).sum()"),
        {"a mapping": VALID_SIMULATION},
    ),
    Scenario(
        "closed-loop-missing-result",
        LOOP | {"closed_loop.tolerances": {"totals": 5}},
        {"'total'": {"closed_loop.tolerances": {"total": 5}}},
    ),
    Scenario(
        "closed-loop-non-numeric-result",
        LOOP | make_reference('{"total": "25"}'),
        {"a real number": VALID_REFERENCE},
    ),
    Scenario(
        "closed-loop-invalid-reference",
        LOOP | make_reference("total: 25"),
        {"Regenerate": VALID_REFERENCE},
    ),
    Scenario(
        "closed-loop-non-finite-reference",
        LOOP | make_reference('{"total": NaN}'),
        {"Regenerate": VALID_REFERENCE},
    ),
    Scenario(
        "closed-loop-shape-mismatch",
        LOOP | make_reference('{"total": [25, 25]}'),
        {"Regenerate": VALID_REFERENCE},
    ),
]


@parametrize_fixes(SCENARIOS)
def test_following_hint_resolves_error(workspace, scenario, hint_part):
    assert_fix_succeeds(workspace, scenario, hint_part)
