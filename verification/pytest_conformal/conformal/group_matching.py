"""Assign the rows of one calibration group to the states of one draw."""

import msgspec
import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray


class GroupLayout(msgspec.Struct, frozen=True):
    """The positions of an error sample's rows within their groups."""

    table_order: IntArray = msgspec.field(name="order")  # sorts the rows as in their table
    coordinates: dict[str, FloatArray]
    has_whole_groups: bool = msgspec.field(name="whole_runs")  # False if a group lacks some rows


def match_by_order(row_count: int, state_count: int, fractions: FloatArray) -> IntArray:
    """Return (draws, states) indices of consecutive rows. `fractions` are uniform in [0, 1).

    A group that holds the states several times, such as once for each time step, is divided into
    blocks, and each draw selects one. Rows from different blocks would average out their errors.
    """
    block_count = max(1, row_count // max(state_count, 1))
    block_indices = np.floor(fractions * block_count)[:, None]
    positions = (np.arange(state_count) + 0.5) / state_count
    return np.asarray((block_indices + positions) * row_count / block_count).astype(int)


def match_by_coordinates(
    row_points: FloatArray, state_points: FloatArray, fractions: FloatArray
) -> IntArray:
    """Return the (draws, states) indices of the nearest rows. `fractions` are uniform in [0, 1).

    Among rows with equal coordinates, all states of a draw take the same rank, which keeps a
    dimension that is not a coordinate, such as time, constant.
    """
    from scipy.spatial import KDTree  # serving does not otherwise pay for this import

    points, point_ids, counts = np.unique(
        row_points, axis=0, return_inverse=True, return_counts=True
    )
    _, nearest = KDTree(points).query(state_points)
    ranks = (fractions[:, None] * counts[nearest]).astype(int)
    starts = np.cumsum(counts) - counts
    return np.asarray(np.argsort(point_ids, kind="stable")[starts[nearest] + ranks])
