"""Loads one version: checks its files, chooses between stock and the rewrite, and warms it up."""

import contextlib
import shutil
import tempfile
import threading
import weakref
from typing import Any

import tensorflow as tf

from ..base.errors import Error, first_line
from ..base.worker import Died, Raised, Worker
from ..models import checkpoints
from ..models.model_files import Model, read_model
from ..ops import HEAVY_OPS, KERNEL_OPS, PATTERN_OPS
from . import warmup
from .batching import Batcher
from .errors import log
from .servable import Servable
from .settings import Settings
from .trial import Trial, Verdict

_TRIAL_SECONDS = 1800


class Loader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        batching = settings.batching()
        self._batch_slots = threading.Semaphore(batching.num_batch_threads if batching else 1)
        self._worker: Worker | None = None
        self._folders: set[str] = set()  # each holds a rewritten model

    def close(self) -> None:
        """Stops a trial that is under way, and removes all rewritten models."""
        if worker := self._worker:
            worker.kill()
        for folder in [*self._folders]:
            self._remove(folder)

    def _remove(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        self._folders.discard(folder)

    def load(self, name: str, version: int, path: str) -> tuple[Servable, Verdict]:
        """Raises `Error` if the version cannot be served at all."""
        flags, model = self._settings.flags, read_model(path)
        tags = {tag.strip() for tag in flags.saved_model_tags.split(",")}
        found = [i for i, g in enumerate(model.meta_graphs) if {*g.meta_info_def.tags} == tags]
        if not found:
            raise Error(f"Could not find meta graph def matching supplied tags: {sorted(tags)}")
        checkpoints.verify(model)
        logs = warmup.recorded(path) if flags.enable_model_warmup else []
        with contextlib.ExitStack() as cleanup:
            verdict, cases, rewritten = self._choose(model, found[0], cleanup)
            servable = Servable(rewritten or model, found[0], self._settings)
            servable.inline = verdict.inline
            for _ in range(max(flags.num_request_iterations_for_warmup, 1)):
                warmup.replay(servable, logs)
            _warm(servable, cases if flags.enable_model_warmup else [])
            if rewritten:  # a model may read its assets at any time
                weakref.finalize(servable, cleanup.pop_all().close).atexit = False
        servable.name, servable.version = name, version
        if batching := self._settings.batching(path):
            servable.batcher = Batcher(batching, self._batch_slots)
            _keep_effects_out_of_batches(servable, (rewritten or model).graph_defs[found[0]])
        return servable, verdict

    def _choose(
        self, model: Model, meta_graph: int, cleanup: contextlib.ExitStack
    ) -> tuple[Verdict, list[warmup.Case], Model | None]:
        """Returns the verdict, requests to warm up with, and the rewritten model if that serves."""
        used = {node.op for node in model.nodes()}
        is_rewritten = not used.isdisjoint(KERNEL_OPS)
        if not is_rewritten and not self._settings.rewrite:
            return Verdict("not_asked", "--stock was given"), [], None
        if (
            used.isdisjoint(HEAVY_OPS | PATTERN_OPS | KERNEL_OPS)
            and not self._settings.flags.rules_path
        ):
            return Verdict("nothing_to_rewrite", "it has no op that gains"), [], None
        cases: list[warmup.Case] = []
        with Worker({}, _TRIAL_SECONDS) as self._worker:
            try:
                self._worker.create(Trial, model.path, meta_graph, self._settings)
            except Raised as error:
                raise Error(str(error)) from None
            except Died as error:
                raise Error(f"a trial process that loaded {model.path} {error}") from None
            try:
                cases = self._worker.call("generate")
                if is_rewritten:
                    return self._worker.call("as_it_came"), cases, None
                self._folders.add(folder := tempfile.mkdtemp(prefix="tf-mkl-passes-"))
                cleanup.callback(self._remove, folder)
                verdict = self._worker.call("judge", f"{folder}/model")
            except (Died, Raised, OSError) as error:
                verdict = Verdict("failed", f"its trial failed: {first_line(error)}")
        return verdict, cases, read_model(f"{folder}/model") if verdict.takes_rewrite else None


def _keep_effects_out_of_batches(servable: Servable, graph_def: Any) -> None:
    """The requests of a batch that fails run again, which would repeat their side effects."""
    for name, signature in servable.signatures.items():
        fetches = [*filter(None, signature.outputs.values())]
        if signature.inputs and warmup.changes_state(graph_def, fetches):
            servable.unbatched.update(fetches)
            log.info(
                "%s: the signature %s has side effects, so it is not batched", servable.name, name
            )


def _warm(servable: Servable, cases: list[warmup.Case]) -> None:
    """Optimizes each signature's graph. A program plans its buffers on its second run."""
    for signature in servable.signatures.values():
        with contextlib.suppress(tf.errors.OpError):  # a client that calls it gets the error
            servable.prepare(signature)
    for case in cases * 2:
        servable.run_alone(*case)
