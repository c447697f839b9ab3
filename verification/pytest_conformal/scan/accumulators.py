"""Accumulators, which reduce a table's batches to one result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

from pytest_conformal.arrays import drain_chunks
from pytest_conformal.scan.hashing import MAX_PRIORITY


class Accumulator[Batch, State, Result](Protocol):
    """A reduction whose result does not depend on how its batches are divided among workers.

    `summarize_batch` and `merge_states` are pure, and a state can be pickled.
    """

    def summarize_batch(self, batch: Batch, /) -> State: ...

    def merge_states(self, left: State, right: State, /) -> State:
        """Exactly associative. The rows of `left` precede those of `right`."""

    def finalize_state(self, state: State, /) -> Result:
        """This takes ownership of `state`, and may empty it."""


class PriorityAccumulator[Batch, State](ABC):
    """Keeps the rows with the lowest priorities, so rows merged so far can rule others out."""

    @abstractmethod
    def summarize_batch(self, batch: Batch, max_priority: np.uint64 = MAX_PRIORITY, /) -> State:
        """`max_priority` is that of other rows of the table. It only saves time."""

    @abstractmethod
    def get_max_priority(self, state: State, /) -> np.uint64:
        """Return the priority above which no row can be kept."""


class ColumnAccumulator[Batch, Chunk]:
    """Concatenates the arrays that `extract_chunk` returns for each batch."""

    def __init__(self, extract_chunk: Callable[[Batch], Chunk]) -> None:
        self._extract_chunk = extract_chunk

    def summarize_batch(self, batch: Batch) -> list[Chunk]:
        return [self._extract_chunk(batch)]

    def merge_states(self, left: list[Chunk], right: list[Chunk]) -> list[Chunk]:
        return left + right

    def finalize_state(self, state: list[Chunk]) -> Chunk:
        return drain_chunks(state)


class SumAccumulator[Total]:
    """Adds batches that are already totals."""

    def summarize_batch(self, batch: Total) -> Total:
        return batch

    def merge_states(self, left: Any, right: Total) -> Total:
        total: Total = left + right
        return total

    def finalize_state(self, state: Total) -> Total:
        return state


class ExactSum:
    """A sum of floats that is rounded once, so that their grouping cannot change it."""

    def __init__(self, term: float = 0.0) -> None:
        is_finite = np.isfinite(term)
        self._finite, self._non_finite = (Fraction(term), 0.0) if is_finite else (Fraction(), term)

    def __add__(self, other: ExactSum) -> ExactSum:
        total = ExactSum(self._non_finite + other._non_finite)
        total._finite = self._finite + other._finite
        return total

    def compute_mean(self, count: int) -> float:
        return float(self._finite / count) + self._non_finite


type AnyAccumulator = Accumulator[Any, Any, Any]


class Reduction:
    """The states of several accumulators. A state is None until its accumulator gets a batch."""

    def __init__(
        self, accumulators: Sequence[AnyAccumulator], max_priorities: Sequence[np.uint64] = ()
    ) -> None:
        """`max_priorities` are those of another reduction over the same table."""
        self._accumulators = accumulators
        self.states: list[Any] = [None] * len(accumulators)
        self.max_priorities = list(max_priorities) or [MAX_PRIORITY] * len(accumulators)

    def add_batches(self, batches: Sequence[Any]) -> None:
        """Add one batch, or None, for each accumulator."""
        for index, batch in enumerate(batches):
            if batch is None:
                continue
            if isinstance(accumulator := self._accumulators[index], PriorityAccumulator):
                self._merge(index, accumulator.summarize_batch(batch, self.max_priorities[index]))
            else:
                self._merge(index, accumulator.summarize_batch(batch))

    def add_states(self, states: Sequence[Any]) -> None:
        """Add the states of the rows that follow."""
        for index, state in enumerate(states):
            if state is not None:
                self._merge(index, state)

    def __getitem__[Result](self, accumulator: Accumulator[Any, Any, Result]) -> Result:
        """Finalize the state of `accumulator`, which is possible only once."""
        index = self._accumulators.index(accumulator)
        state, self.states[index] = self.states[index], None
        assert state is not None
        return accumulator.finalize_state(state)

    def __contains__(self, accumulator: AnyAccumulator) -> bool:
        return self.states[self._accumulators.index(accumulator)] is not None

    def _merge(self, index: int, state: Any) -> None:
        accumulator, previous = self._accumulators[index], self.states[index]
        self.states[index] = (
            state if previous is None else accumulator.merge_states(previous, state)
        )
        if isinstance(accumulator, PriorityAccumulator):
            self.max_priorities[index] = accumulator.get_max_priority(self.states[index])
