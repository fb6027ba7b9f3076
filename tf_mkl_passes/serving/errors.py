"""Errors that a client receives, each with a gRPC status code."""

import logging

import tensorflow as tf
from grpc import StatusCode

log = logging.getLogger("tf_mkl_passes.serving")

_BY_NUMBER = {code.value[0]: code for code in StatusCode}
# gRPC sends the message in a header, which clients limit in size.
_LONGEST_MESSAGE = 1024


class RequestError(Exception):
    """Clients match on the texts of common errors, so those are TensorFlow Serving's."""

    def __init__(self, message: str, code: StatusCode = StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


def code_of(error: Exception) -> StatusCode:
    if isinstance(error, tf.errors.OpError):
        return _BY_NUMBER[error.error_code]
    return error.code if isinstance(error, RequestError) else StatusCode.INTERNAL


def message_of(error: Exception) -> str:
    """An error that is neither ours nor TensorFlow's is a bug, whose details stay in the log."""
    if not isinstance(error, RequestError | tf.errors.OpError):
        log.error("a request failed", exc_info=error)
        return f"Internal error: {type(error).__name__}"
    text = getattr(error, "message", str(error))
    return text[:_LONGEST_MESSAGE] + "...TRUNCATED" * (len(text) > _LONGEST_MESSAGE)
