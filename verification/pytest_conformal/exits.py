"""Exit status 1 when a model terminates the process, as Fortran's STOP does with status 0."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, NoReturn

_MESSAGE = (
    b"\npytest-conformal: the process terminated while the gate ran, as by exit() or a Fortran "
    b"STOP in a model. Nothing is certified. Have the model raise an error instead.\n"
)


@contextmanager
def trap_process_exit() -> Iterator[None]:
    """Make C's `exit` and `os._exit` print a message, and exit with status 1."""
    original_exit = os._exit
    trapped_pid: int | None = os.getpid()  # a forked child may exit with any status
    stderr = -1

    def fail_if_trapped(_: object = None) -> None:
        if os.getpid() == trapped_pid:
            with suppress(OSError):
                os.write(stderr, _MESSAGE)
            original_exit(1)

    def handle_exit(status: int) -> NoReturn:
        fail_if_trapped()
        original_exit(status)

    with ExitStack() as stack:
        with suppress(OSError):
            stderr = os.dup(2)  # pytest's capture redirects the original
            stack.callback(os.close, stderr)
        stack.enter_context(_register_c_exit_handler(fail_if_trapped))
        os._exit = handle_exit
        try:
            yield
        finally:
            trapped_pid, os._exit = None, original_exit


@contextmanager
def _register_c_exit_handler(handler: Callable[[object], None]) -> Iterator[None]:
    """Unregistering `handler` also calls it."""
    if not (library := _load_c_library()):
        yield
        return
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(handler)
    handle = ctypes.cast(callback, ctypes.c_void_p)
    library["__cxa_atexit"](callback, None, handle)
    try:
        yield
    finally:
        library["__cxa_finalize"](handle)


@cache
def _load_c_library() -> Any:
    """Return None unless libc can unregister a handler: one that outlived Python would crash."""
    try:
        library = ctypes.CDLL(None)
        register, unregister = library["__cxa_atexit"], library["__cxa_finalize"]
    except OSError, TypeError, AttributeError:
        return None
    # musl has both functions but unregisters nothing, so test them with a harmless handler.
    library.calloc.restype = ctypes.POINTER(ctypes.c_int64)
    timestamp = library.calloc(1, 8)
    register(library.time, timestamp, timestamp)
    unregister(timestamp)
    return library if timestamp[0] else None
