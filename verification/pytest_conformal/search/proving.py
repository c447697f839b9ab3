"""The adapter between a spec's claims about its model and the prover in `proofs`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np

from pytest_conformal.arrays import BoolArray, FloatArray, IntArray
from pytest_conformal.conformal.limits import widen_limits
from pytest_conformal.conformal.scores import PredictionComponents
from pytest_conformal.errors import format_list
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.search.domain import SearchDomain, compute_valid_mask


@dataclass(frozen=True)
class ProofGoal:
    """The claim that `compute_quantity(region_indices, physical_values)` is within `limits`.

    The quantity must be non-decreasing in `physical_values`.
    """

    compute_quantity: Callable[[IntArray, FloatArray], FloatArray]
    limits: tuple[float, float]
    tightness: float | None = None


class Proof(msgspec.Struct, frozen=True):
    """The progress of a proof."""

    bound: tuple[float, float] | None = None  # None unless the proof is complete
    # Of the domain's volume, or of the test rows.
    proved_fraction: float = msgspec.field(default=0.0, name="share")
    box_count: int = msgspec.field(default=0, name="boxes")
    unsupported_reason: str | None = msgspec.field(default=None, name="obstacle")


@dataclass(frozen=True)
class ProofAttempt:
    """A proof, and the worst quantity that the runtime produced during it, if there is one."""

    proof: Proof
    worst_value: float = 0.0
    worst_region_index: int = 0
    worst_inputs: dict[str, object] | None = None
    is_refuted: bool = False


def prove_goals(
    results: ScanResults,
    goals: Mapping[str, ProofGoal],
    regions: tuple[FloatArray, FloatArray] | None = None,
) -> dict[str, ProofAttempt]:
    """Prove each output's goal over the domain, or over the (lower, upper) boxes in `regions`."""
    from pytest_conformal.proofs.forms import UnsupportedGraphError

    reason = _find_unsupported_reason(results)
    try:
        if not reason:
            return _Prover(results).prove_goals(goals, regions)
    except UnsupportedGraphError as error:
        reason = str(error)
    return dict.fromkeys(goals, ProofAttempt(Proof(unsupported_reason=reason)))


def _find_unsupported_reason(results: ScanResults) -> str | None:
    if not results.spec.model.onnx:
        return "the prover requires an ONNX model"
    kinds = results.surrogate.region.inputs
    if names := [name for name, kind in kinds.items() if kind.is_category]:
        return f"the prover does not support categorical inputs ({format_list(names)})"
    names = [
        name
        for name, kind in kinds.items()
        if kind.allows_missing or kind.grid.unmasked_indices is not None
    ]
    if names:
        return f"the prover does not support inputs with missing values ({format_list(names)})"
    return None


class _Prover:
    def __init__(self, results: ScanResults) -> None:
        from pytest_conformal.proofs.network import Network

        self._spec, self._surrogate = results.spec, results.surrogate
        self._domain = domain = SearchDomain(results)
        mapping = self._surrogate.build_tensor_mapping(domain.split_values(domain.upper[None]))
        runner, tensor_names = mapping.runner, mapping.result_tensor_names
        feeds = {}
        for feed in runner.feeds:
            columns = np.concatenate([domain.column_indices[name] for name in feed.input_names])
            feeds[feed.name] = np.tile(columns, runner.fixed_batch_size or 1).reshape(feed.shape)
        # output -> component -> its column indices in the result of `_stack_components`
        self._component_columns: dict[str, PredictionComponents] = {}

        def select_cells(*tensors: FloatArray) -> FloatArray:
            first_row = mapping.extract_first_row(dict(zip(tensor_names, tensors, strict=True)))
            outputs = self._surrogate.get_components(first_row)
            offset = 0
            for output, components in outputs.items():
                component_columns = self._component_columns.setdefault(output, {})
                for component, values in components.items():
                    component_columns[component] = offset + np.arange(values.shape[1])
                    offset += values.shape[1]
            return np.asarray(_stack_components(outputs)[0])

        self._network = Network(runner.path, feeds, tensor_names, select_cells)

    def prove_goals(
        self, goals: Mapping[str, ProofGoal], regions: tuple[FloatArray, FloatArray] | None
    ) -> dict[str, ProofAttempt]:
        from pytest_conformal.proofs.branching import Claim, prove_claims

        lower, upper = self._compute_guarded_box()
        boxes = (
            (lower[None], upper[None]) if regions is None else tuple(np.clip(regions, lower, upper))
        )
        claims = [
            Claim(
                partial(self._compute_quantities, output, goal),
                next(iter(self._component_columns[output].values())),
                goal.limits,
                goal.tightness,
            )
            for output, goal in goals.items()
        ]
        budget = self._spec.search.budget
        proof_results = prove_claims(self._network, self._run_model, boxes, claims, budget)
        attempts = {}
        for output, result in zip(goals, proof_results, strict=True):
            fraction = (
                result.proved_volume_fraction
                if regions is None
                else result.proved_region_count / len(regions[0])
            )
            bound = result.bound if result.verdict == "proved" else None
            proof = Proof(bound, fraction, result.box_count)
            if witness := result.worst_witness:
                inputs = self._domain.describe_values(witness.inputs)
                attempts[output] = ProofAttempt(
                    proof, witness.value, witness.region_index, inputs, result.verdict == "refuted"
                )
            else:
                attempts[output] = ProofAttempt(proof)
        return attempts

    def _compute_guarded_box(self) -> tuple[FloatArray, FloatArray]:
        """Intersect the domain with `guard.box`."""
        lower, upper, guard = self._domain.lower.copy(), self._domain.upper.copy(), self._spec.guard
        for name, limits in ((guard and guard.box) or {}).items():
            if (columns := self._domain.column_indices.get(name)) is not None:
                lower[columns], upper[columns] = np.clip(
                    [lower[columns], upper[columns]], *widen_limits(limits)
                )
        return lower, upper

    def _run_model(self, values: FloatArray) -> tuple[BoolArray, FloatArray]:
        accepted_mask = self._surrogate.compute_accepted_mask(self._domain.split_values(values))
        if not accepted_mask.any():
            return accepted_mask, np.empty((0, 0))
        outputs = self._surrogate.predict(self._domain.split_values(values[accepted_mask]))
        return accepted_mask, _stack_components(outputs)

    def _compute_quantities(
        self, output: str, goal: ProofGoal, region_indices: IntArray, cells: FloatArray
    ) -> FloatArray:
        method = self._surrogate.methods[output]
        components = {
            component: cells[:, columns]
            for component, columns in self._component_columns[output].items()
        }
        physical_values = method.compute_point_prediction(components)
        keep_mask = compute_valid_mask(method, components) | np.isinf(physical_values)
        return goal.compute_quantity(region_indices, np.where(keep_mask, physical_values, np.nan))


def _stack_components(outputs: Mapping[str, PredictionComponents]) -> FloatArray:
    return np.hstack([values for components in outputs.values() for values in components.values()])
