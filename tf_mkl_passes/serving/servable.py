"""One loaded version of a model."""

import functools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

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


class Servable:
    """The session closes once the model manager and the last request have let go of it."""

    def __init__(self, model: Model, meta_graph: int, settings: Settings) -> None:
        self.flags, self.name, self.version = settings.flags, "", 0
        definitions = model.meta_graphs[meta_graph].signature_def
        # A part of a message would keep the whole graph in memory.
        self.signatures = {
            key: type(each).FromString(each.SerializeToString())
            for key, each in definitions.items()
        }
        self.is_rewritten = any(node.op in KERNEL_OPS for node in model.nodes())
        self.batcher: Batcher | None = None
        infos = (info for each in self.signatures.values() for info in each.inputs.values())
        self.shapes = {info.name: shape_of(info.tensor_shape) for info in infos}
        self.session = sessions.open_session(model, meta_graph, settings.session_config())
        weakref.finalize(self, self.session.close).atexit = False
        # Whether ops run on the request's own thread, which spares a hand-over to TensorFlow's.
        self.inline = False
        make = functools.partial(runtime.session_callable, self.session)
        self._callable = functools.lru_cache(_MOST_CALLABLES)(make)

    def prepare(self, feeds: Sequence[str], fetches: Sequence[str]) -> Callable[..., Any]:
        """Optimizes the graph for these tensors, unless that has been done."""
        return self._callable((*sorted(feeds),), (*sorted({*fetches}),), self.inline)

    def run(self, feeds: Feeds, fetches: Sequence[str], api: str = "") -> Feeds:
        """Runs one request, in a batch with others if batching is on."""
        start = time.perf_counter()
        if self.batcher and feeds:
            results = self.batcher.run(self.run_alone, feeds, fetches, self.shapes)
        else:
            results = self.run_alone(feeds, fetches)
        metrics.count_run(self.name, api, start)
        return results

    def run_alone(self, feeds: Feeds, fetches: Sequence[str]) -> Feeds:
        if self.is_rewritten:
            self._check_shapes(feeds)
        values = self.prepare([*feeds], fetches)(*(feeds[name] for name in sorted(feeds)))
        arrays = (np.asarray(v, object if isinstance(v, bytes) else None) for v in values)
        return dict(zip(sorted({*fetches}), arrays, strict=True))

    def _check_shapes(self, feeds: Mapping[str, np.ndarray]) -> None:
        """A session does not check a signature's shapes, but the rewrite has relied on them."""
        for name, array in feeds.items():
            if (wanted := self.shapes[name]) is None:
                continue
            pairs = zip(wanted, array.shape, strict=False)
            if len(wanted) != array.ndim or any(n is not None and n != m for n, m in pairs):
                declared = [-1 if size is None else size for size in wanted]
                raise RequestError(
                    f"Input {name} has shape {[*array.shape]}, but the signature has {declared}"
                )
