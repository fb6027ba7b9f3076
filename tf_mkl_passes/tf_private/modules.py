"""The imports from TensorFlow's private modules, and the calls into them on graphs and files."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ..base.errors import Error
from ..base.versions import TESTED

try:
    from tensorflow.core.framework import tensor_pb2
    from tensorflow.core.function.polymorphism import function_cache
    from tensorflow.core.protobuf import (
        config_pb2,
        fingerprint_pb2,
        saved_model_pb2,
        trackable_object_graph_pb2,
    )
    from tensorflow.python import _pywrap_tfe
    from tensorflow.python.client import pywrap_tf_session
    from tensorflow.python.eager import cancellation, context, execute, record, tape
    from tensorflow.python.eager.polymorphic_function import (
        atomic_function,
        concrete_function,
        eager_function_run,
        function_type_utils,
        polymorphic_function,
        tracing_compilation,
    )
    from tensorflow.python.framework import func_graph, kernels, op_def_registry, ops
    from tensorflow.python.grappler import tf_optimizer
    from tensorflow.python.ops import control_flow_util, handle_data_util
    from tensorflow.python.saved_model.pywrap_saved_model import fingerprinting
    from tensorflow.python.util import nest
except ImportError as error:
    raise Error(
        f"TensorFlow {tf.__version__} lacks a part that this package needs ({error}); "
        f"these versions work: {', '.join(TESTED)}"
    ) from error

__all__ = [
    "atomic_function",
    "cancellation",
    "concrete_function",
    "config_pb2",
    "context",
    "control_flow_util",
    "eager_function_run",
    "execute",
    "func_graph",
    "function_cache",
    "function_type_utils",
    "handle_data_util",
    "nest",
    "polymorphic_function",
    "record",
    "tape",
    "tracing_compilation",
]

EAGER_EXTENSION = _pywrap_tfe.__file__
default_graph = ops._default_graph_stack.get_default
is_nothing_recording = _pywrap_tfe.TFE_Py_TapeSetIsEmpty
EagerTensor = ops.EagerTensor
SavedModel = saved_model_pb2.SavedModel
TensorProto = tensor_pb2.TensorProto
TrackableObjectGraph = trackable_object_graph_pb2.TrackableObjectGraph


def fingerprint(folder: str) -> Any:
    """A fresh `FingerprintDef` for the SavedModel in `folder`."""
    return fingerprint_pb2.FingerprintDef.FromString(fingerprinting.CreateFingerprintDef(folder))


def load_plugin(path: str) -> None:
    """The public function would also reset the list of devices, which the user may have set."""
    pywrap_tf_session.TF_LoadPluggableDeviceLibrary(path)


def run_grappler(graph_def: Any, kept: Sequence[str]) -> Any:
    """What TensorFlow's own optimizers make of a graph for the CPU."""
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=graph_def)
    meta_graph.collection_def["train_op"].node_list.value.extend(kept)
    for node in meta_graph.graph_def.node:
        node.device = "/job:localhost/replica:0/task:0/device:CPU:0"
    config = tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.min_graph_nodes = -1
    # It then trusts a placeholder's shape, as it always does a function argument's.
    options.arithmetic_optimization = options.AGGRESSIVE
    optimized = tf_optimizer.OptimizeGraph(config, meta_graph)
    for node in optimized.node:
        node.device = ""
    return optimized


def op_def(op: str) -> Any:
    return op_def_registry.get(op)


def registered_kernels(op: str) -> Any:
    return kernels.get_registered_kernels_for_op(op).kernel
