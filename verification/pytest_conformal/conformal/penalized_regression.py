"""The regression behind `score: learned`, and its cross-validation against a constant."""

from collections.abc import Callable

import numpy as np
import scipy
from scipy.special import expit

from pytest_conformal.arrays import FloatArray, IntArray

_PENALTY_ITERATIONS = 6
_PENALTY_RANGE = (1e-2, 1e6)
_FOLD_COUNT = 5
_SHRINKAGE_FACTORS = (0.5, 1.0)


class PenalizedLogisticRegression:
    """Fits a linear function f so that the conditional mean of expit(offsets + f) is `targets`.

    Each block of the design matrix has a separate ridge penalty, set by evidence maximization
    (MacKay, 1992). Correlation within a cluster increases the dispersion, and so the penalties.
    """

    def __init__(self, blocks: list[FloatArray], offsets: FloatArray, targets: FloatArray) -> None:
        columns = np.hstack(blocks)
        self._column_means = columns.mean(axis=0)
        self._design = np.c_[np.ones(len(targets)), columns - self._column_means]
        block_widths = [1, *(block.shape[1] for block in blocks)]
        self._block_indices = np.repeat(np.arange(len(blocks) + 1), block_widths)
        self._offsets, self._targets = offsets, targets
        self._penalties = np.r_[1e-6, np.ones(len(blocks))]
        self._weights = np.zeros(len(self._block_indices))
        self._weights[0] = scipy.optimize.brentq(
            lambda intercept: (expit(offsets + intercept) - targets).sum(),
            -200 - offsets.max(),
            200 - offsets.min(),
        )

    def fit(self, cluster_ids: IntArray) -> list[FloatArray]:
        """Return the weights of each block, without the intercept."""
        # Measured with the intercept only, since the full model would absorb the cluster effects.
        cluster_dispersion = max(
            0, self._compute_dispersion(cluster_ids) - self._compute_dispersion()
        )
        for _ in range(_PENALTY_ITERATIONS):
            self._weights, hessian = self._minimize_loss(max_steps=2)
            dispersion = self._compute_dispersion() + cluster_dispersion
            shrinkage = self._penalties[self._block_indices] * np.diag(np.linalg.inv(hessian))
            degrees_of_freedom = np.bincount(self._block_indices, 1 - shrinkage)
            squared_norms = np.bincount(self._block_indices, self._weights**2) + 1e-12
            penalties = dispersion * degrees_of_freedom / squared_norms
            self._penalties[1:] = np.clip(penalties, *_PENALTY_RANGE)[1:]
        self._weights, _ = self._minimize_loss(max_steps=12)
        return [
            self._weights[self._block_indices == index] for index in range(1, len(self._penalties))
        ]

    @property
    def intercept(self) -> float:
        """For the blocks as they were given, without centering."""
        return float(self._weights[0] - self._column_means @ self._weights[1:])

    def _compute_dispersion(self, cluster_ids: IntArray | None = None) -> float:
        probabilities = expit(self._offsets + self._design @ self._weights)
        residuals = probabilities - self._targets
        sums = residuals if cluster_ids is None else np.sort(np.bincount(cluster_ids, residuals))
        return float(sums @ sums / (probabilities @ (1 - probabilities) + 1e-9))

    def _minimize_loss(self, max_steps: int) -> tuple[FloatArray, FloatArray]:
        """Take damped Newton steps, and return the new weights and the last Hessian."""
        design, offsets, targets = self._design, self._offsets, self._targets
        weights, penalties = self._weights, self._penalties[self._block_indices]

        def compute_loss(weights: FloatArray) -> float:
            logits = offsets + design @ weights
            log_loss = np.logaddexp(0, logits).sum() - targets @ logits
            return float(log_loss + penalties @ weights**2 / 2)

        for _ in range(max_steps):
            probabilities = expit(offsets + design @ weights)
            weighted_design = design * np.sqrt(probabilities * (1 - probabilities))[:, None]
            hessian = weighted_design.T @ weighted_design + np.diag(penalties)
            gradient = (probabilities - targets) @ design + penalties * weights
            step = scipy.linalg.cho_solve(scipy.linalg.cho_factor(hessian), gradient)
            if step @ gradient < 1e-3:
                break
            previous_loss = compute_loss(weights)
            while compute_loss(weights - step) > previous_loss:
                step = step / 2
            weights = weights - step
        return weights, hessian


def predict_out_of_fold(
    blocks: list[FloatArray], offsets: FloatArray, targets: FloatArray, cluster_ids: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Predict each row from a fit, penalties included, that saw no row of its cluster.

    Return the centered predictions and the means that they are centered on. Both are zero if there
    is only one cluster. The rows must be shuffled, since their order assigns the folds.
    """
    _, first_rows, inverse = np.unique(cluster_ids, return_index=True, return_inverse=True)
    cluster_indices = np.argsort(np.argsort(first_rows))[inverse]
    fold_indices, design = cluster_indices % _FOLD_COUNT, np.hstack(blocks)
    deviations, means = np.zeros(len(offsets)), np.zeros(len(offsets))
    for fold in np.unique(fold_indices) if len(first_rows) > 1 else ():
        mask = fold_indices != fold
        regression = PenalizedLogisticRegression(
            [block[mask] for block in blocks], offsets[mask], targets[mask]
        )
        values = design @ np.concatenate(regression.fit(cluster_indices[mask]))
        deviations[~mask] = values[~mask] - values[mask].mean()
        means[~mask] = regression.intercept + values[mask].mean()
    return deviations, means


def select_shrinkage_factor(
    compute_losses: Callable[[float], FloatArray], cluster_ids: IntArray
) -> float:
    """Return the factor on a fit with the lowest loss, or 0 if none wins by one standard error.

    `compute_losses` maps a factor to each row's out-of-fold loss.
    """
    baseline_losses, total_gains = compute_losses(0.0), {0.0: 0.0}
    _, cluster_indices, sizes = np.unique(cluster_ids, return_inverse=True, return_counts=True)
    for factor in _SHRINKAGE_FACTORS:
        gains = baseline_losses - compute_losses(factor)
        deviations = np.bincount(cluster_indices, gains) - sizes * gains.mean()
        if gains.sum() > np.linalg.norm(np.sort(deviations)):
            total_gains[factor] = float(gains.sum())
    return max(total_gains, key=total_gains.__getitem__)
