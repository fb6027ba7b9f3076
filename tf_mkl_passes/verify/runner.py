"""Runs a model file. Lives in a worker process."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from ..models import sessions
from ..models.model_files import read_model
from . import timing
from .profile import NodeTime, profile

STOCK = {"TF_ENABLE_ONEDNN_OPTS": "0"}
ONEDNN = {"TF_ENABLE_ONEDNN_OPTS": "1"}


class Runner:
    def __init__(
        self, path: str, meta_graph: int, grappler: bool = True, checkpoint: str | None = None
    ) -> None:
        """`checkpoint` is for a MetaGraphDef that has none beside it."""
        self._open = contextlib.ExitStack()
        loading = sessions.load(
            read_model(path), meta_graph, grappler=grappler, checkpoint=checkpoint
        )
        self.session = self._open.enter_context(loading)

    def run(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, str], targets: Sequence[str] = ()
    ) -> dict[str, Any]:
        return self.session.run([outputs, targets], feeds)[0]

    def burst(self, feeds: Mapping[str, Any], outputs: Mapping[str, str]) -> float:
        return timing.burst(lambda: self.session.run(outputs, feeds))

    def profile(self, feeds: Mapping[str, Any], outputs: Mapping[str, str]) -> list[NodeTime]:
        return profile(self.session, outputs, feeds)
