"""Classifier-based estimation of the ratio of the target density to the calibration density."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from scipy.special import logit

from pytest_conformal.arrays import BoolArray, FloatArray, IntArray, renumber_by_first_appearance
from pytest_conformal.conformal.features import shuffle_by_content
from pytest_conformal.stats.covariate_shift import MAX_DENSITY_RATIO_ROWS, DensityRatios

_FOLD_COUNT = 5
_MAX_TREE_COUNT = 60
_MAX_HISTOGRAM_BINS = 255
# Fewer target groups are not representative of future groups, so their rows count individually.
_MIN_TARGET_GROUP_COUNT = 20


def estimate_density_ratios(
    calibration: FloatArray,
    target: FloatArray,
    calibration_group_ids: IntArray | None = None,
    target_group_ids: IntArray | None = None,
) -> DensityRatios:
    """Return the out-of-fold odds of boosted trees, for two (rows, features) matrices.

    Trees resolve the sharp boundary of the calibration's support. They quickly overfit groups, so
    a group stays in one fold, and cross-validation then selects the number of trees.
    """
    if target_group_ids is not None and len(np.unique(target_group_ids)) < _MIN_TARGET_GROUP_COUNT:
        target_group_ids = None
    features = np.concatenate([calibration, target])
    features[np.isinf(features)] = np.nan
    target_mask = np.arange(len(features)) >= len(calibration)
    folds = np.r_[
        _assign_folds(calibration, calibration_group_ids), _assign_folds(target, target_group_ids)
    ]
    sample_rows = np.r_[
        shuffle_by_content(calibration)[:MAX_DENSITY_RATIO_ROWS],
        shuffle_by_content(target)[:MAX_DENSITY_RATIO_ROWS] + len(calibration),
    ]
    classifiers = {}
    for fold in np.unique(folds):
        training_rows = sample_rows[folds[sample_rows] != fold]
        if len(set(target_mask[training_rows])) < 2:
            training_rows = sample_rows  # a table with one group or one row cannot be held out
        classifiers[fold] = _TargetClassifier(features[training_rows], target_mask[training_rows])
    tree_count = _MAX_TREE_COUNT
    if calibration_group_ids is not None or target_group_ids is not None:
        losses = []
        for fold in np.unique(folds[sample_rows]):
            rows = sample_rows[folds[sample_rows] == fold]
            losses.append(classifiers[fold].compute_losses(features[rows], target_mask[rows]))
        tree_count = int(np.argmin(np.sum(losses, axis=0)))
    ratios = np.ones(len(features))
    for fold, classifier in classifiers.items():
        ratios[folds == fold] = classifier.predict_ratios(features[folds == fold], tree_count)
    outlier_mask = _find_outliers(features[~target_mask], features[target_mask])
    return DensityRatios(ratios[~target_mask], np.where(outlier_mask, np.inf, ratios[target_mask]))


class _TargetClassifier:
    """Boosted trees that discriminate target rows from calibration rows."""

    def __init__(self, features: FloatArray, target_mask: BoolArray) -> None:
        from sklearn.ensemble import HistGradientBoostingClassifier

        self._column_mask = ~np.isnan(features).all(axis=0)
        self._prior_logit = logit(target_mask.mean())
        self._edges = [_compute_edges(column) for column in features[:, self._column_mask].T]
        self._model = HistGradientBoostingClassifier(
            max_iter=_MAX_TREE_COUNT, max_depth=3, early_stopping=False, random_state=0
        ).fit(self._to_bin_indices(features), target_mask)

    def predict_ratios(self, features: FloatArray, tree_count: int) -> FloatArray:
        logits = next(islice(self._iter_staged_logits(features), tree_count, None))
        return np.asarray(np.exp(np.clip(logits - self._prior_logit, -100, 100)))

    def compute_losses(self, features: FloatArray, target_mask: BoolArray) -> list[float]:
        """Return the log loss for each number of trees."""
        signs = np.where(target_mask, -1, 1)
        staged_logits = self._iter_staged_logits(features)
        return [np.logaddexp(0, signs * logits).sum() for logits in staged_logits]

    def _iter_staged_logits(self, features: FloatArray) -> Iterator[FloatArray]:
        """Yield the logits for 0, 1, 2, ... trees."""
        yield np.full(len(features), self._prior_logit)
        yield from map(
            np.ravel, self._model.staged_decision_function(self._to_bin_indices(features))
        )

    def _to_bin_indices(self, features: FloatArray) -> FloatArray:
        """Bin here: scikit-learn's bins differ between releases, which would change thresholds."""
        features = features[:, self._column_mask]
        bin_indices = np.column_stack(
            list(map(np.searchsorted, self._edges, features.T, strict=True))
        )
        return np.where(np.isnan(features), np.nan, bin_indices)


def _compute_edges(column: FloatArray) -> FloatArray:
    values = column[~np.isnan(column)]
    if len(unique_values := np.unique(values)) <= _MAX_HISTOGRAM_BINS:
        return (unique_values[:-1] + unique_values[1:]) / 2
    percentiles = np.linspace(0, 100, _MAX_HISTOGRAM_BINS + 1)[1:-1]
    return np.unique(np.percentile(values, percentiles, method="averaged_inverted_cdf"))


def _find_outliers(calibration: FloatArray, target: FloatArray) -> BoolArray:
    """Mask the target rows that are outside a column's calibration range by over half its width.

    A cross-validated classifier cannot detect groups that each deviate in a different direction.
    """
    minima, maxima = np.fmin.reduce(calibration), np.fmax.reduce(calibration)
    return np.asarray((np.abs(target - (minima + maxima) / 2) > maxima - minima).any(axis=1))


def _assign_folds(features: FloatArray, group_ids: IntArray | None) -> IntArray:
    """Assign folds invariantly to row order. A group, or a set of equal rows, shares a fold."""
    if group_ids is None:
        group_ids = np.unique(np.nan_to_num(features), axis=0, return_inverse=True)[1].ravel()
    shuffled_ids = group_ids[shuffle_by_content(features)]
    group_folds = np.zeros(group_ids.max() + 1, dtype=int)
    group_folds[shuffled_ids] = renumber_by_first_appearance(shuffled_ids) % _FOLD_COUNT
    return group_folds[group_ids]
