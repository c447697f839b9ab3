"""The interface of a scan's executor, and the default one, which uses threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Protocol

from pytest_conformal.io.background import complete_future

if TYPE_CHECKING:
    from pytest_conformal.resources import TableKey
    from pytest_conformal.surrogate import Surrogate

_PREFETCH_BATCH_COUNT = 2

type ProgressCallback = Callable[[int], object]  # receives a number of further rows


@dataclass(frozen=True)
class Worker:
    """What an executor provides to a task."""

    # User code need not be thread-safe, so a task passes every call of it to this function.
    call_user_code: Callable[[Callable[[], Any]], Any]
    report_progress: ProgressCallback
    has_idle_thread: bool = False


@dataclass(frozen=True)
class Task[Argument, Result]:
    """A function to map over the chunks of one table."""

    function: Callable[[Argument, Worker], Result]
    surrogate: Surrogate
    table_key: TableKey


class ScanExecutor(Protocol):
    runs_user_code_in_parallel: bool

    def map_task[Argument, Result](
        self, task: Task[Argument, Result], arguments: Iterable[Argument], report: ProgressCallback
    ) -> Generator[Result]:
        """Yield the results in order. `arguments` is consumed only a few items ahead."""


class ThreadExecutor:
    """User code runs on the calling thread, whose thread-local settings it may depend on."""

    runs_user_code_in_parallel = False

    def __init__(self, thread_count: int | None = None, pool: ThreadPoolExecutor | None = None):
        self._thread_count, self._pool = thread_count or os.process_cpu_count() or 1, pool

    def map_task[Argument, Result](
        self, task: Task[Argument, Result], arguments: Iterable[Argument], report: ProgressCallback
    ) -> Generator[Result]:
        remaining = iter(arguments)
        leading = list(islice(remaining, min(2, self._thread_count)))
        if len(leading) < 2:
            worker = Worker(lambda function: function(), report, self._thread_count > 1)
            yield from (task.function(argument, worker) for argument in chain(leading, remaining))
            return
        calls = _CallQueue(report)
        worker = Worker(calls.call_on_owner_thread, calls.report_progress)
        pending = deque[Future[Result]]()
        pool = nullcontext(self._pool) if self._pool else ThreadPoolExecutor(self._thread_count)
        with pool as threads:
            try:
                for argument in chain(leading, remaining):
                    pending.append(threads.submit(task.function, argument, worker))
                    if len(pending) > self._thread_count:
                        yield calls.serve_until_done(pending.popleft())
                while pending:
                    yield calls.serve_until_done(pending.popleft())
            finally:
                calls.close()
                wait([future for future in pending if not future.cancel()])


class _CallQueue:
    """Calls that worker threads pass to the thread that created the queue."""

    def __init__(self, report: ProgressCallback) -> None:
        self._report = report
        self._calls = SimpleQueue[Callable[[], object]]()
        self._closed = Future[None]()

    def call_on_owner_thread(self, function: Callable[[], Any]) -> Any:
        result = Future[Any]()
        self._calls.put(partial(complete_future, result, function))
        wait([result, self._closed], return_when=FIRST_COMPLETED)
        self._raise_if_closed()
        return result.result()

    def report_progress(self, row_count: int) -> None:
        """This is also where a task stops, after an error in another or after Ctrl-C."""
        self._raise_if_closed()
        self._report(row_count)

    def serve_until_done[T](self, future: Future[T]) -> T:
        future.add_done_callback(lambda _: self._calls.put(lambda: None))
        while not future.done():
            self._calls.get()()
        return future.result()

    def close(self) -> None:
        self._closed.set_result(None)

    def _raise_if_closed(self) -> None:
        if self._closed.done():
            raise CancelledError


def prefetch_items[T](items: Iterator[T]) -> Iterator[T]:
    """Advance `items` on a background thread. No item may be None."""
    with ThreadPoolExecutor(1) as executor:
        pending = deque(executor.submit(next, items, None) for _ in range(_PREFETCH_BATCH_COUNT))
        while (item := pending.popleft().result()) is not None:
            pending.append(executor.submit(next, items, None))
            yield item
