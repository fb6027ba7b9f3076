"""TensorFlow's eager runtime: running functions and ops on it, and where it runs them."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from ..base.errors import Error
from .modules import (
    EAGER_EXTENSION,
    atomic_function,
    cancellation,
    config_pb2,
    context,
    default_graph,
    execute,
    is_nothing_recording,
)


def plain_runtime() -> Any:
    """The eager context, if a call made now runs at once, with nothing to record, distribute or
    cancel it. Otherwise None."""
    runtime = context._context
    if runtime is None or not runtime._thread_local_data.is_eager or not is_nothing_recording():
        return None
    # TensorFlow's own accessors take several times as long, when these are not set.
    if default_graph()._thread_local.__dict__.get("_distribution_strategy_stack"):
        return None
    # Older versions hold the manager itself here, or None, and newer ones a stack for each thread.
    active = cancellation._active_context
    can_cancel = active.__dict__.get("manager_stack") if type(active) is threading.local else active
    return None if can_cancel else runtime


def run_function(name: str, outputs: int, inputs: Sequence[Any], executor: str = "") -> list[Any]:
    runtime = context.context()
    options = runtime.function_call_options
    executor = options.executor_type or executor
    attrs = ("executor_type", executor, "config_proto", options.config_proto_serialized)
    return execute.quick_execute(name, outputs, inputs, attrs, runtime)


def session_callable(
    session: Any, feeds: Sequence[str], fetches: Sequence[str], inline: bool
) -> Any:
    """Returns a function from arrays to arrays that skips all of `Session.run`'s Python.

    With `inline`, the ops run on the caller's thread.
    """
    options = config_pb2.CallableOptions(feed=feeds, fetch=fetches)
    options.run_options.inter_op_thread_pool = -1 if inline else 0
    return session._make_callable_from_options(options)


def run_op(op: str, outputs: int, inputs: Sequence[Any], attrs: tuple[Any, ...]) -> list[Any]:
    """Runs an op that has no Python function. `attrs` has each name, followed by its value."""
    return execute.quick_execute(op, outputs, inputs, attrs, context.context())


@contextlib.contextmanager
def eagerly(device: str) -> Iterator[None]:
    """Ops inside run at once on this device, even during a trace."""
    with tf.init_scope(), context.eager_mode(), tf.device(device):
        yield


def synchronously() -> contextlib.AbstractContextManager[None]:
    """Ops inside get their own executor, so that a failure leaves no mark on the program's."""
    return context.execution_mode(context.SYNC)


def identity() -> int:
    """Tells the present runtime from one that has been reset."""
    return id(context.context())


def add_function(definition: Any, function_type: Any = None) -> Any:
    """Registers a `FunctionDef`. The runtime forgets it when the last such result goes."""
    runtime, name = context.context(), definition.signature.name
    if not runtime.has_function(name):
        runtime.add_function_def(definition)
    return atomic_function.AtomicFunction(name, runtime, function_type)


def function_def(name: str) -> Any:
    """The registered function of this name, or None."""
    runtime = context.context_safe()
    return runtime.get_function_def(name) if runtime and runtime.has_function(name) else None


def cluster(*, or_collective: bool = False) -> Any:
    """The `ServerDef` that eager calls are connected to, or None. It does not start the runtime."""
    runtime = context.context_safe()
    return runtime and (
        runtime._server_def or (or_collective and runtime._collective_ops_server_def) or None
    )


def started_servers() -> list[Any]:
    """The `ServerDef` of each server in this process, of which TensorFlow keeps no list."""
    kinds = [tf.distribute.Server, *tf.distribute.Server.__subclasses__()]
    servers = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
    return [server.server_def for server in servers if hasattr(server, "_server_def")]


def device_name() -> str:
    return context.context().device_name


def new_handle(value: Any) -> Any:
    """The handle of a new variable that holds the value, and that no scope gets to see."""
    handle = tf.raw_ops.VarHandleOp(
        dtype=value.dtype, shape=value.shape, shared_name=context.anonymous_name()
    )
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle


def eager_tensor_functions() -> tuple[list[Any], Any]:
    """What kernels/program/direct_call.cc needs to take and give eager tensors: the addresses of
    four functions and of the runtime, and the object that keeps the runtime alive."""
    names = ("_Z18EagerTensor_HandlePK7_object", "_Z21EagerTensorFromHandleP16TFE_TensorHandleb")
    names += ("TFE_TensorHandleResolve", "TFE_NewTensorHandleFromTensor")  # type: ignore[assignment]
    try:
        functions = [*map(ctypes.CDLL(EAGER_EXTENSION).__getitem__, names)]
    except AttributeError as error:
        raise Error(str(error)) from None
    capsule, api = context.context()._handle, ctypes.pythonapi
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return [*functions, unwrap(("PyCapsule_GetPointer", api))(capsule, name)], capsule
