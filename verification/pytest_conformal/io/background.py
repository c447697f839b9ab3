"""Run a function on another thread, and pass its outcome through a future."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread


def run_in_background[T](function: Callable[[], T]) -> Future[T]:
    """Use a daemon thread, so that neither Ctrl-C nor the exit waits for `function`."""
    future = Future[T]()
    Thread(target=complete_future, args=(future, function), daemon=True).start()
    return future


def complete_future[T](future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)
