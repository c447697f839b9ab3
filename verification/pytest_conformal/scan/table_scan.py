"""Map over the chunks of a table on an executor, and merge the accumulators' states in order."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from pytest_conformal.scan.accumulators import AnyAccumulator, Reduction
from pytest_conformal.scan.chunks import Chunk, ReadTally
from pytest_conformal.scan.executors import (
    ProgressCallback,
    ScanExecutor,
    Task,
    Worker,
    prefetch_items,
)
from pytest_conformal.scan.reader import TableReader, TableSummary
from pytest_conformal.scan.rows import CategoryEncoder, Rows
from pytest_conformal.surrogate import Surrogate

# A model in Python may be slow, so even a small table gives it enough batches for a few workers.
_MIN_BATCH_COUNT = 8
_MIN_BATCH_ROW_COUNT = 1_024

# Calls any user code, and returns a function that calls none and gives a batch for each stream.
type BatchPreparer = Callable[[Rows], Callable[[], Sequence[Any]]]


@dataclass(frozen=True)
class TableScan:
    """The batches, and so the results, are the same on every executor."""

    reader: TableReader
    surrogate: Surrogate
    executor: ScanExecutor
    calls_model: bool = True

    def reduce_streams(
        self, prepare: BatchPreparer, streams: Sequence[Sequence[AnyAccumulator]]
    ) -> tuple[TableSummary, Reduction]:
        """Each stream is a list of accumulators that get the same batches."""
        reducer = _ChunkReducer(
            self.reader,
            self.surrogate if self.calls_model else None,
            prepare,
            streams,
            self._choose_batch_size(),
        )
        reduction, total = Reduction(reducer.accumulators), ReadTally()
        is_parallel = self.executor.runs_user_code_in_parallel
        chunks = self.reader.list_chunks(reducer.batch_size if is_parallel else None)
        if self.reader.settings.grouping and len(chunks) > 1:
            chunks = self._index_chunks(chunks, total.groups)
        with self.reader.open_progress_bar() as progress_bar:
            while chunks:
                chunks = self._reduce_chunks(reducer, chunks, reduction, total, progress_bar.update)
        return self.reader.summarize(total), reduction

    def _choose_batch_size(self) -> int | None:
        if not (self.calls_model and self.surrogate.loader.is_python_model):
            return None
        # A power of two, so that a text file's blank lines rarely change it.
        size = 1 << (self.reader.max_row_count // _MIN_BATCH_COUNT).bit_length()
        return max(_MIN_BATCH_ROW_COUNT, size // 2)

    def _reduce_chunks(
        self,
        reducer: _ChunkReducer,
        chunks: list[Chunk],
        reduction: Reduction,
        total: ReadTally,
        report: ProgressCallback,
    ) -> list[Chunk]:
        """Stop after a chunk with fewer rows than lines, and return the rest with new offsets."""
        arguments = ((chunk, tuple(reduction.max_priorities)) for chunk in chunks)
        with closing(self._map_function(reducer.reduce_chunk, arguments, report)) as results:
            for index, (chunk, following) in enumerate(pairwise([*chunks, None])):
                assert chunk
                tally, states = next(results)
                self.reader.register_units(tally)
                total.add_tally(tally)
                reduction.add_states(states)
                del states
                end_offset = chunk.offset + tally.stored_row_count
                is_continued = following and following.partition_index == chunk.partition_index
                if following and is_continued and following.offset != end_offset:
                    remaining = [replace(following, offset=end_offset), *chunks[index + 2 :]]
                    break
            else:
                return []
        return self._index_chunks(remaining, total.groups)

    def _index_chunks(self, chunks: list[Chunk], encoder: CategoryEncoder) -> list[Chunk]:
        """Read the chunks once more, for their exact offsets and the ids of their groups."""
        offsets = Counter({chunks[0].partition_index: chunks[0].offset})
        tallies = self._map_function(partial(_tally_chunk, self.reader), iter(chunks), lambda _: 0)
        indexed = []
        for chunk, tally in zip(chunks, tallies, strict=True):
            group_ids = encoder.encode_names(tally.groups.names)
            indexed.append(
                replace(chunk, offset=offsets[chunk.partition_index], group_ids=group_ids)
            )
            offsets[chunk.partition_index] += tally.stored_row_count
        return indexed

    def _map_function[Argument, Result](
        self,
        function: Callable[[Argument, Worker], Result],
        arguments: Iterator[Argument],
        report: ProgressCallback,
    ) -> Generator[Result]:
        task = Task(function, self.surrogate, self.reader.key)
        return self.executor.map_task(task, arguments, report)


@dataclass(frozen=True)
class _ChunkReducer:
    reader: TableReader
    surrogate: Surrogate | None  # None if `prepare` calls neither the model nor other user code
    prepare: BatchPreparer
    streams: Sequence[Sequence[AnyAccumulator]]
    batch_size: int | None

    @property
    def accumulators(self) -> list[AnyAccumulator]:
        return [accumulator for stream in self.streams for accumulator in stream]

    def reduce_chunk(
        self, argument: tuple[Chunk, Sequence[np.uint64]], worker: Worker
    ) -> tuple[ReadTally, list[Any]]:
        chunk, max_priorities = argument
        reduction, tally = Reduction(self.accumulators, max_priorities), ReadTally()
        loader = self.surrogate.loader if self.surrogate else None
        if self.surrogate and self.surrogate.spec.model.onnx:  # or each thread would load it
            worker.call_user_code(partial(getattr, loader, "model"))
        selected = self.reader.read_chunk(chunk, tally, self.batch_size)
        prefetches = worker.has_idle_thread and not self.reader.is_cached(chunk)
        for rows in prefetch_items(selected) if prefetches else selected:
            if len(rows):
                prepare = partial(self.prepare, rows)
                is_serial = loader and not loader.is_thread_safe
                batches = (worker.call_user_code(prepare) if is_serial else prepare())()
                pairs = zip(batches, self.streams, strict=True)
                reduction.add_batches([batch for batch, stream in pairs for _ in stream])
            worker.report_progress(rows.batch.row_count)
        if chunk.group_ids is not None:  # the table's encoder already has these groups
            tally.groups = CategoryEncoder()
        return tally, reduction.states


def _tally_chunk(reader: TableReader, chunk: Chunk, worker: Worker) -> ReadTally:
    tally = ReadTally()
    for rows in reader.read_chunk(chunk, tally, only_selection_columns=True):
        worker.report_progress(rows.batch.row_count)
    return tally
