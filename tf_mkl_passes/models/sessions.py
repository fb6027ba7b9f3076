"""Loads any model into a TensorFlow 1 session, as TensorFlow Serving does.

That also opens the SavedModels that tf.saved_model.load cannot.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ..base.errors import Error, first_line
from . import checkpoints, io_extra
from .model_files import Model

v1 = tf.compat.v1


@contextlib.contextmanager
def load(
    model: Model,
    meta_graph: int = 0,
    *,
    initialize: bool = True,
    grappler: bool = True,
    checkpoint: str | None = None,
) -> Iterator[Any]:
    """The session and its graph are the defaults inside the block.

    Without `initialize`, variables are restored but tables and assets are not set up.
    """
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = not grappler
    with open_session(model, meta_graph, config, initialize, checkpoint) as session:
        yield session


def open_session(
    model: Model,
    meta_graph: int,
    config: Any,
    initialize: bool = True,
    checkpoint: str | None = None,
) -> Any:
    """Returns a session that the caller has to close."""
    if problem := io_extra.missing_op(model.graph_defs):
        raise Error(f"cannot run {model.path}: {problem}")
    config.allow_soft_placement = True
    with tf.Graph().as_default():
        session = v1.Session(config=config)
        try:
            if model.kind == "GraphDef":
                tf.import_graph_def(model.proto, name="")
            elif model.kind == "SavedModel" and initialize:
                tags = model.meta_graphs[meta_graph].meta_info_def.tags
                v1.saved_model.load(session, tags, model.path)
            else:
                saver = v1.train.import_meta_graph(model.meta_graphs[meta_graph])
                if saver and (checkpoint := model.checkpoint or checkpoint):
                    saver.restore(session, checkpoint)
                if initialize:
                    session.run(v1.tables_initializer())
            if model.kind == "SavedModel" and model.checkpoint:
                _restore_the_rest(session, model.meta_graphs[meta_graph], model.checkpoint)
        except (ValueError, KeyError, RuntimeError, tf.errors.OpError) as error:
            session.close()
            raise Error(f"TensorFlow cannot load {model.path}: {first_line(error)}") from None
    return session


def read_variables(session: Any, names: Iterable[str]) -> dict[str, np.ndarray]:
    """The values of those of these variable nodes that have one."""
    handles = {name: session.graph.get_tensor_by_name(f"{name}:0") for name in names}
    reads = {
        name: tf.raw_ops.ReadVariableOp(resource=handle, dtype=handle.op.get_attr("dtype"))
        if handle.dtype == tf.resource
        else handle
        for name, handle in handles.items()
    }
    ready = _have_values(session, handles)
    values = session.run({name: read for name, read in reads.items() if ready[name]})
    return {name: np.asarray(value) for name, value in values.items()}


def _have_values(session: Any, handles: dict[str, Any]) -> dict[str, bool]:
    def test(handle: Any) -> Any:
        if handle.dtype == tf.resource:
            return tf.raw_ops.VarIsInitializedOp(resource=handle)
        return tf.raw_ops.IsVariableInitialized(ref=handle)

    return session.run({name: test(handle) for name, handle in handles.items()})


def _restore_the_rest(session: Any, meta_graph: Any, checkpoint: str) -> None:
    """tf.saved_model.save gives a Keras 3 model a saver that restores copies of its variables."""
    keys = checkpoints.object_keys(meta_graph, checkpoint)
    handles = {name: session.graph.get_tensor_by_name(f"{name}:0") for name in keys}
    if missing := [name for name, ready in _have_values(session, handles).items() if not ready]:
        values = tf.raw_ops.RestoreV2(
            prefix=checkpoint,
            tensor_names=[keys[name] for name in missing],
            shape_and_slices=[""] * len(missing),
            dtypes=[handles[name].op.get_attr("dtype") for name in missing],
        )
        pairs = zip(missing, values, strict=True)
        session.run([tf.raw_ops.AssignVariableOp(resource=handles[n], value=v) for n, v in pairs])
