"""Eager tensors as the passes' constants, and back, with as few copies as are safe."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from ..kernels.loader import op_library
from ..tf_private import runtime

_IS_BORROWED = "_TfMklIsBorrowed"  # only ever run eagerly, so no graph holds it
NUMBERS = (tf.float32, tf.float64, tf.int8, tf.int32, tf.int64)
_VIEWED = (tf.float32, tf.float64)
# Traces of one function compute the same constants. Each is one tensor while any trace captures
# it, so it is held once, and saved once.
_by_content: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
# Without the op library, which marks their buffers, these are the exports that are known.
_exported: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_borrowed(tensor: Any) -> bool | None:
    """Whether someone outside TensorFlow can change the values. None if that is not known."""
    if not tensor.shape.num_elements() or not _is_local(tensor):
        return False
    if op_library().problem:
        views = map(_view, [*_exported.values()] if tensor.dtype in NUMBERS else ())
        return any(np.may_share_memory(_view(tensor), view) for view in views) or None
    with runtime.eagerly(tensor.device):
        return ask_library(tensor)


def ask_library(tensor: Any, *, exports: bool = False) -> bool:
    """Runs the op behind `is_borrowed`, eagerly and on the current device."""
    attrs = (
        "T",
        tf.float32.as_datatype_enum,
        "Tinput",
        tensor.dtype.as_datatype_enum,
        "exports",
        exports,
    )
    return bool(runtime.run_op(_IS_BORROWED, 1, [tensor], attrs)[0])


def note_export(tensor: Any) -> None:
    """Another library is about to get the tensor's memory by DLPack, and may then write to it."""
    if tensor.dtype not in NUMBERS or not tensor.shape.num_elements() or not _is_local(tensor):
        return
    exported = _view(tensor)
    for weights in [*_all_weights]:
        weights.note_export(exported)
    if op_library().problem:
        _exported[id(tensor)] = tensor
    else:
        with runtime.eagerly(tensor.device):
            ask_library(tensor, exports=True)


def _view(tensor: Any) -> np.ndarray:
    return np.asarray(memoryview(tensor))


def _is_local(tensor: Any) -> bool:
    """Whether the values are in this process's main memory."""
    device = tf.DeviceSpec.from_string(tensor.backing_device)
    server = runtime.cluster()
    here = not server or (device.job, device.task) == (server.job_name, server.task_index)
    return here and device.device_type == "CPU"


class Constants:
    """The constants of one trace, as arrays for the passes and as tensors to capture."""

    def __init__(self) -> None:
        self._viewed: dict[int, Any] = {}  # by address

    def array(self, tensor: Any) -> np.ndarray:
        """The values as they are now: a view if they cannot change, and otherwise a copy."""
        if tensor.dtype in _VIEWED and _is_local(tensor) and is_borrowed(tensor) is False:
            array = _view(tensor)
            self._viewed[array.ctypes.data] = tensor
            return array
        return np.asarray(tensor.numpy())

    def tensor(self, array: np.ndarray) -> Any:
        """An eager tensor with these values, which never change. Call it in eager mode."""
        viewed = self._viewed.get(array.ctypes.data) if array.flags.c_contiguous else None
        is_view = viewed is not None and viewed.shape.num_elements() == array.size
        content = (
            array.ctypes.data
            if is_view
            else hashlib.sha256(np.ravel(array).view(np.uint8).data).digest()
        )
        key = (runtime.identity(), array.dtype, array.shape, content)
        if (shared := _by_content.get(key)) is None:
            shared = _by_content[key] = (
                tf.reshape(viewed, array.shape) if is_view else tf.constant(array)
            )
        return shared


class FixedWeights:
    """What the traces of one decorated function take for constant: the snapshot of its frozen
    variables, and the tensors that it captures."""

    def __init__(self) -> None:
        self._snapshot: dict[int, Any] = {}  # by the id of a variable's handle, while that lives
        self._captured: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._functions: weakref.WeakSet[Any] = weakref.WeakSet()  # one for each bound method
        _all_weights.add(self)

    def __reduce__(self) -> tuple[Callable[[], FixedWeights], tuple[()]]:
        """A copy of the function has no traces, and takes a snapshot of its own."""
        return FixedWeights, ()

    def used_by(self, function: Any) -> None:
        self._functions.add(function)

    def capture(self, tensor: Any) -> None:
        if _is_local(tensor):
            self._captured[id(tensor)] = tensor

    def frozen(self, handle: Any, dtype: tf.DType) -> Any:
        """The variable's value when a trace first asked, or None. Call it in eager mode."""
        if id(handle) not in self._snapshot:
            if not tf.raw_ops.VarIsInitializedOp(resource=handle):
                return None
            value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
            is_safe = dtype.is_quantized or is_borrowed(value) is False
            self._snapshot[id(handle)] = value if is_safe else _copy(value)
            weakref.finalize(handle, _forget, weakref.WeakMethod(self.forget), id(handle))
        return self._snapshot[id(handle)]

    def forget(self, key: int) -> None:
        self._snapshot.pop(key, None)

    def note_export(self, exported: np.ndarray) -> None:
        """The snapshot gets a copy of that memory. The next call traces again, with it or with a
        captured tensor that is no longer constant."""

        def is_shared(tensor: Any) -> bool:
            is_visible = tensor.dtype in NUMBERS and _is_local(tensor)
            return is_visible and np.may_share_memory(_view(tensor), exported)

        frozen = {key: _copy(value) for key, value in [*self._snapshot.items()] if is_shared(value)}
        captured = [key for key, value in [*self._captured.items()] if is_shared(value)]
        self._snapshot |= frozen
        for key in captured:
            del self._captured[key]
        for function in [*self._functions] if frozen or captured else ():
            function.forget_traces()


_all_weights: weakref.WeakSet[FixedWeights] = weakref.WeakSet()


def _copy(tensor: Any) -> Any:
    with tf.init_scope():
        return tf.constant(tensor.numpy())


def _forget(method: weakref.WeakMethod[Any], key: int) -> None:
    if (forget := method()) is not None:
        forget(key)
