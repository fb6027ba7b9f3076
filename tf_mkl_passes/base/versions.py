"""The TensorFlow versions that are tested, and a self-check for any other."""

import contextlib
import functools
import hashlib
import os
from importlib import metadata
from pathlib import Path

from .worker import Died, Raised, Worker

TESTED = ("2.16", "2.20", "2.21", "2.22")
_CHECKING = "TF_MKL_IN_SELF_CHECK"
_CHECK = "tf_mkl_passes.verify.self_checks:run"  # only the other process imports it
_TIMEOUT = 180


def untested() -> str | None:
    """The start of a message, if this TensorFlow is not a tested one."""
    import tensorflow as tf

    if ".".join(tf.__version__.split(".")[:2]) in TESTED or _CHECKING in os.environ:
        return None
    return f"TensorFlow {tf.__version__} is not a tested version ({', '.join(TESTED)})"


def self_check(subject: str) -> str | None:
    """Checks a target, or "enable", in a process of its own. Returns what failed, if anything."""
    try:
        with Worker({_CHECKING: subject, "TF_ENABLE_ONEDNN_OPTS": "0"}, _TIMEOUT) as worker:
            worker.create(_CHECK, subject)
    except (Died, Raised) as error:
        named = "enable()" if subject == "enable" else f"the {subject} target"
        return f"the self-check of {named} failed: {error}"
    return None


@functools.cache
def problem(subject: str) -> str | None:
    """Why a target, or "enable", must not be used on an untested version.

    A self-check that has passed is remembered on disk.
    """
    if not (message := untested()) or (passed := _marker(subject)).exists():
        return None
    if failure := self_check(subject):
        return f"{message}, and {failure}"
    with contextlib.suppress(OSError):
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()
    return None


def checked_target() -> str | None:
    """The target that this process exists to check, if it does."""
    return os.environ.get(_CHECKING)


def _marker(target: str) -> Path:
    import tensorflow as tf

    libraries = sorted(Path(__file__).parents[1].glob("kernels/**/*.so"))
    facts = [target, tf.__version__, tf.__file__, os.environ.get("TF_MKL_LIBDNNL")]
    facts += [metadata.version("tf-mkl-passes"), *(path.stat().st_mtime for path in libraries)]
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(
        cache, "tf_mkl_passes", f"passed-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
    )
