"""An object in a process of its own, with its own settings. A crash there is an error here."""

import functools
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

from .errors import first_line


class Raised(Exception):
    """The call raised in the worker, which lives on."""


class Died(Exception):
    """The worker crashed or timed out."""


class Worker:
    def __init__(self, environment: Mapping[str, str], timeout: float) -> None:
        self._timeout = timeout
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        inherited = {"TF_CPP_MIN_LOG_LEVEL": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                env={**os.environ, **inherited, **environment},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )

    def create(self, factory: Callable[..., Any] | str, *args: Any) -> None:
        """Makes the object that later calls go to. A factory may be named as "module:name"."""
        if isinstance(factory, str):
            factory = functools.partial(_call_named, factory)
        self.call(factory, *args)

    def call(self, method: str | Callable[..., Any], *args: Any) -> Any:
        try:
            self._connection.send((method, args))
            if not self._connection.poll(self._timeout):
                self._process.kill()
                raise Died(f"timed out after {self._timeout:g} s")
            failed, result = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            raise Died(": ".join([f"crashed with {how}", *last_words])) from None
        if failed:
            raise Raised(result)
        return result

    def kill(self) -> None:
        """Makes a call that another thread is waiting for raise `Died`."""
        self._process.kill()
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        self._connection.close()
        self._log.close()


def _call_named(name: str, *args: Any) -> Any:
    return pkgutil.resolve_name(name)(*args)


def _serve(connection: Connection) -> None:
    subject = None
    while True:
        method, args = connection.recv()
        try:
            if callable(method):
                subject, result = method(*args), None
            else:
                result = getattr(subject, method)(*args)
        except Exception as error:
            connection.send((True, first_line(error)))
        else:
            connection.send((False, result))


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    finally:
        os._exit(1)  # the parent is gone, and closing a session at exit can hang
