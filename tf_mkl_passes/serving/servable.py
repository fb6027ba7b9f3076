"""One loaded version of a model."""

import functools
import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..graph.ir import Shape
from ..graph.protos import shape_of
from ..models import sessions
from ..models.model_files import Model
from ..ops import KERNEL_OPS
from ..tf_private import runtime
from . import metrics
from .batching import Batcher, Feeds
from .errors import RequestError
from .settings import Settings

# Each set of inputs and outputs is optimized on its own, and clients choose the outputs.
_MOST_CALLABLES = 64


class Signature:
    """A `SignatureDef` as dictionaries, which a request reads far faster than a message's maps."""

    def __init__(self, definition: Any) -> None:
        # A part of a message would keep the whole graph in memory.
        self.definition = own = type(definition).FromString(definition.SerializeToString())
        self.method_name: str = own.method_name
        self.inputs: dict[str, str] = {alias: info.name for alias, info in own.inputs.items()}
        self.outputs: dict[str, str] = {alias: info.name for alias, info in own.outputs.items()}
        self.types: dict[str, int] = {alias: info.dtype for alias, info in own.inputs.items()}
        self.defaults: dict[str, Any] = dict(own.defaults)


class Servable:
    """The session closes once the model manager and the last request have let go of it."""

    def __init__(self, model: Model, meta_graph: int, settings: Settings) -> None:
        self.flags, self.name, self.version = settings.flags, "", 0
        definitions = model.meta_graphs[meta_graph].signature_def
        self.signatures = {key: Signature(each) for key, each in definitions.items()}
        self.is_rewritten = any(node.op in KERNEL_OPS for node in model.nodes())
        self.batcher: Batcher | None = None
        self.unbatched: set[str] = set()  # the outputs of the signatures that have side effects
        infos = (info for each in definitions.values() for info in each.inputs.values())
        self.shapes = {info.name: shape_of(info.tensor_shape) for info in infos}
        self.session = sessions.open_session(model, meta_graph, settings.session_config())
        weakref.finalize(self, self.session.close).atexit = False
        # Whether ops run on the request's own thread, which spares a hand-over to TensorFlow's.
        self.inline = False
        make = functools.partial(runtime.session_callable, self.session)
        self._callable = functools.lru_cache(_MOST_CALLABLES)(make)

    def prepare(self, signature: Signature) -> None:
        """Optimizes the graph for the signature's tensors, unless that has been done."""
        feeds, fetches = ({*ends.values()} for ends in (signature.inputs, signature.outputs))
        self._callable((*sorted(feeds),), (*sorted(fetches),), self.inline)

    def run(self, feeds: Feeds, fetches: Sequence[str], api: str = "") -> Feeds:
        """Runs one request, in a batch with others if batching is on."""
        start = time.perf_counter()
        if self.batcher and feeds and self.unbatched.isdisjoint(fetches):
            results = self.batcher.run(self.run_alone, feeds, fetches, self.shapes)
        else:
            results = self.run_alone(feeds, fetches)
        metrics.count_run(self.name, api, start)
        return results

    def run_alone(self, feeds: Feeds, fetches: Sequence[str]) -> Feeds:
        if self.is_rewritten:
            for name, array in feeds.items():
                _check_shape(name, array.shape, self.shapes[name])
        names, wanted = sorted(feeds), sorted({*fetches})
        call = self._callable((*names,), (*wanted,), self.inline)
        values = call(*[feeds[name] for name in names])
        arrays = [np.asarray(v, object if isinstance(v, bytes) else None) for v in values]
        return dict(zip(wanted, arrays, strict=True))


@functools.lru_cache(4096)
def _check_shape(name: str, shape: tuple[int, ...], declared: Shape | None) -> None:
    """A session does not check a signature's shapes, but the rewrite has relied on them."""
    if not tf.TensorShape(declared).is_compatible_with(shape):
        sizes = [-1 if size is None else size for size in declared or ()]
        raise RequestError(f"Input {name} has shape {[*shape]}, but the signature has {sizes}")
