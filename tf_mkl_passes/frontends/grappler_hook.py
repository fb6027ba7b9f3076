"""Registers the C hook with Grappler, and serves its requests on a thread of its own."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import enum
import os
import queue
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from ..base.errors import Error, first_line, warn_once
from ..kernels.loader import built_library
from ..tf_private import modules
from .logs import unchanged_log

_LONGEST_WAIT_TO_FORK = 30.0


class Kind(enum.IntEnum):
    """What the C hook found out about a graph. It sends only those that are to be rewritten."""

    TO_REWRITE = 1
    NOT_TO_RUN = 2
    NOTHING_TO_GAIN = 3


# Takes a serialized graph, the nodes to keep and the fetches. Returns b"" to change nothing.
Optimizer = Callable[[Kind, bytes, Sequence[str], Sequence[str]], bytes]


def _loaded_libraries_with(symbol: str) -> Iterator[ctypes.CDLL]:
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    for path in sorted({line[line.index("/") :] for line in maps if ".so" in line and "/" in line}):
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(path, os.RTLD_NOLOAD), symbol):
                yield library


class Hook:
    """There can be one in a process, and it cannot be unregistered."""

    def __init__(self) -> None:
        try:
            path = built_library("libtf_mkl_hook.so")
            # TensorFlow aborts the process if two optimizers claim one device type.
            for other in _loaded_libraries_with("TF_InitGraph"):
                if Path(other._name).resolve() != path.resolve():
                    raise OSError(f"another Grappler plugin is loaded, {other._name}")
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise Error(f"cannot hook into Grappler: {first_line(error)}") from None
        for name in ("prepare", "look_for", "attach", "is_served"):
            getattr(self._library, f"tf_mkl_{name}").restype = ctypes.c_bool
        tensorflow = next(_loaded_libraries_with("TF_GetNodesToPreserveList"), ctypes.pythonapi)
        handles = (ctypes.c_void_p(each._handle) for each in (tensorflow, ctypes.pythonapi))
        if not self._library.tf_mkl_prepare(*handles):
            raise Error("cannot hook into Grappler: this TensorFlow lacks its C interface")
        self._optimizer: Optimizer | None = None
        self._rewrites = 0
        self._busy = threading.RLock()
        self._start()
        atexit.register(self._close)
        os.register_at_fork(
            before=self._pause, after_in_parent=self._resume, after_in_child=self._restart
        )
        modules.load_plugin(str(path))

    def look_for(self, ops: Collection[str]) -> None:
        """A graph that has none of these ops does not wait for the optimizer."""
        names = (ctypes.c_char_p * len(ops))(*map(str.encode, ops))
        if not self._library.tf_mkl_look_for(names, len(names)):
            raise MemoryError

    def use(self, optimizer: Optimizer | None) -> None:
        if optimizer and not self._library.tf_mkl_is_served():
            self._start()
        self._optimizer = optimizer
        self._library.tf_mkl_switch(optimizer is not None, False)

    @property
    def is_in_use(self) -> bool:
        return self._optimizer is not None

    def count_rewrites(self) -> int:
        return self._rewrites

    def _start(self) -> None:
        attached: queue.SimpleQueue[bool] = queue.SimpleQueue()
        try:
            thread = threading.Thread(None, self._serve, "tf_mkl_passes", [attached], daemon=True)
            thread.start()
        except RuntimeError as error:
            raise Error(f"cannot hook into Grappler: {first_line(error)}") from None
        if not attached.get():
            raise Error("cannot hook into Grappler: this system has no clock for a thread")
        self._thread = thread

    def _pause(self) -> None:
        """A fork waits for the graph in hand, so that the child inherits none of its locks."""
        self._busy.acquire(timeout=_LONGEST_WAIT_TO_FORK)

    def _resume(self) -> None:
        with contextlib.suppress(RuntimeError):  # the wait ran out
            self._busy.release()

    def _restart(self) -> None:
        self._busy = threading.RLock()
        self.use(self._optimizer)

    def _close(self) -> None:
        """A thread that is inside TensorFlow when the interpreter stops would abort the process."""
        self._optimizer = None
        self._library.tf_mkl_switch(False, True)
        if self._library.tf_mkl_is_served():
            self._thread.join()

    def _serve(self, attached: queue.SimpleQueue[bool]) -> None:
        attached.put(ready := self._library.tf_mkl_attach())
        starts, sizes = (ctypes.c_void_p * 3)(), (ctypes.c_size_t * 3)()
        while ready and (kind := self._library.tf_mkl_receive(starts, sizes)):
            with self._busy:
                answer = self._optimize(Kind(kind), *map(ctypes.string_at, starts, sizes))
                self._rewrites += bool(answer)
                given_up = self._library.tf_mkl_answer(answer, ctypes.c_size_t(len(answer)))
                del answer  # it may be as large as the model
                for _ in range(given_up):
                    _warn("a graph runs on stock TensorFlow: Python was blocked while it waited")

    def _optimize(self, kind: Kind, graph: bytes, keep: bytes, fetches: bytes) -> bytes:
        try:
            optimizer = self._optimizer
            names = (lines.decode().splitlines() for lines in (keep, fetches))
            return optimizer(kind, graph, *names) if optimizer else b""
        except Exception as error:  # the user's graph is fine, and must go on working
            _warn(
                "a graph runs on stock TensorFlow", f": {type(error).__name__}: {first_line(error)}"
            )
            return b""


def _warn(message: str, detail: str = "") -> None:
    unchanged_log.info("%s", message + detail)
    try:
        warn_once(message, detail)
    except Warning:  # a filter made it an error, which no caller can catch on this thread
        traceback.print_exc()
