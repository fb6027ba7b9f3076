"""The requests that a version gets before any client's: recorded ones, or else generated ones."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from ..base.errors import Error, first_line
from ..graph import families, ops
from ..graph.walks import reach
from ..models.model_files import Model
from ..models.signatures import Signature, ancestors, signatures
from ..ops import programs
from ..ops.lookups.lowering import LOOKUP
from ..verify import inputs
from . import api
from .batching import Feeds
from .errors import RequestError
from .servable import Servable

Case = tuple[Feeds, Sequence[str]]  # the feeds and the fetches of one run

_FILE = "assets.extra/tf_serving_warmup_requests"
_MOST_RECORDS = 1000
_METHODS = {
    "predict_log": api.predict,
    "classify_log": api.classify,
    "regress_log": api.regress,
    "multi_inference_log": api.multi_inference,
}
# TensorFlow marks these as stateful, but running them changes nothing that a client could see.
_HARMLESS = {
    *(*families.CALLS, *families.LOOPS, *families.BRANCHES, programs.STATEFUL_PROGRAM, LOOKUP),
    *"NoOp Assert VarHandleOp VariableV2 VariableShape DisableCopyOnRead CheckNumerics".split(),
    *"HashTableV2 LookupTableFindV2 LookupTableSizeV2".split(),
}


def recorded(version_path: str) -> list[Any]:
    """The `PredictionLog`s of the version's warm-up file, if it has one."""
    if not tf.io.gfile.exists(path := f"{version_path}/{_FILE}"):
        return []
    try:
        records = itertools.islice(tf.compat.v1.io.tf_record_iterator(path), _MOST_RECORDS + 1)
        logs = [*map(PredictionLog.FromString, records)]
    except (DecodeError, tf.errors.OpError) as error:
        raise Error(
            f"{path} is not a TFRecord file of PredictionLogs: {first_line(error)}"
        ) from None
    if len(logs) > _MOST_RECORDS:
        raise Error(f"Number of warmup records exceeds the maximum ({_MOST_RECORDS}) at {path}")
    return logs


def replay(servable: Servable, logs: Sequence[Any]) -> None:
    for number, log in enumerate(logs, 1):
        if (kind := log.WhichOneof("log_type")) not in _METHODS:
            raise Error(f"Unsupported log_type for warmup: {kind}")
        try:
            _METHODS[kind](servable, getattr(log, kind).request)
        except (RequestError, tf.errors.OpError) as error:
            raise Error(f"warm-up request {number} fails: {first_line(error)}") from None


def generated(model: Model, meta_graph: int) -> Iterator[Case]:
    """Strings are empty, which is a valid Example, and then a digit, which is a valid number."""
    for signature in [s for s in signatures(model) if s.meta_graph == meta_graph and s.name]:
        strings = {k: each for k, each in signature.inputs.items() if each.dtype == tf.string}
        others = {key: each for key, each in signature.inputs.items() if key not in strings}
        numeric: Signature = dataclasses.replace(signature, inputs=others)
        for (rows, length), text in zip(inputs.DEFAULT_SIZES, (b"", b"1"), strict=True):
            try:
                (feeds,) = inputs.generated(numeric, rows, [(rows, length)])
            except Error:
                continue
            for each in strings.values():
                sizes = enumerate((None,) if each.shape is None else each.shape)
                shape = [(length if axis else rows) if n is None else n for axis, n in sizes]
                feeds[each.tensor] = np.full(shape, text, object)
            yield feeds, [*signature.outputs.values()]


def changes_state(graph_def: Any, fetches: Sequence[str]) -> bool:
    """Whether the run may have an effect, such as a counter's step, that later requests see."""
    bodies = {function.signature.name: function.node_def for function in graph_def.library.function}

    def used_by(nodes: Any) -> list[str]:
        called = (f.name for node in nodes for f in ops.called_functions(node.attr))
        return [*(node.op for node in programs.with_steps(nodes)), *called]

    used = reach(used_by(ancestors(graph_def, fetches)), lambda op: used_by(bodies.get(op, ())))
    return any(ops.has_effects(op) for op in used.keys() - bodies.keys() - _HARMLESS)
