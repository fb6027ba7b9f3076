"""The log of what runs on stock TensorFlow."""

import functools
import logging

unchanged_log = logging.getLogger("tf_mkl_passes.unchanged")


@functools.cache
def log_compiled(name: str) -> None:
    """Warns once for each name, since a library may ask for XLA without its user's knowing."""
    unchanged_log.warning(
        "tf_mkl_passes leaves %s unchanged: XLA compiles it. Set jit_compile=False to have it "
        "rewritten.",
        name,
    )
