"""`rewrite`: a `GraphDef` in, a `GraphDef` out."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from ..base.config import ConfigSource
from ..base.errors import CalibrationError, Error, warn_once
from ..base.report import Report, Result
from ..base.rule import Rule
from ..calibration import samples
from ..calibration.trials import calibrated, check_request
from ..compile import Origin, compile_module
from ..graph.module import Module
from ..graph.protos import split_name, unread_nodes
from ..models import io_extra, sessions
from ..models.model_files import Model
from ..passes.custom.compiling import target_with
from ..targets.target import Target


def rewrite(
    graph_def: Any,
    outputs: Sequence[str] | None = None,
    target: str = "auto",
    config: ConfigSource = None,
    rules: Sequence[Rule] = (),
    calibration: Iterable[Mapping[Any, Any]] | None = None,
) -> Result:
    """Rewrites a copy of `graph_def`.

    `outputs` keep their names and values; by default they are the nodes that nothing reads.
    Placeholders and stateful nodes stay too. Any other node may be fused away.
    `calibration` has feed dicts, for a config with a lower precision.
    """
    if not isinstance(graph_def, tf.compat.v1.GraphDef):
        raise Error(f"expected a GraphDef, not {type(graph_def).__name__}")
    chosen = target_with(target, config, rules)
    check_request(chosen, calibration)
    if calibration is not None:
        is_listed = isinstance(calibration, Iterable) and not isinstance(calibration, str | Mapping)
        feeds = samples.read(map(_by_tensor_name, calibration) if is_listed else calibration)
        chosen = calibrated(chosen, feeds, lambda trial: _start(graph_def, outputs, trial))
    return rewrite_for(graph_def, outputs, chosen)


def _by_tensor_name(feeds: Any) -> dict[str, Any]:
    if not isinstance(feeds, Mapping):
        raise CalibrationError(f"a sample for a graph is a feed dict, not a {type(feeds).__name__}")
    names = (split_name(str(getattr(key, "name", key))) for key in feeds)
    return {f"{n}:{i}": value for (n, i), value in zip(names, feeds.values(), strict=True)}


@contextlib.contextmanager
def _start(graph_def: Any, outputs: Any, target: Target) -> Iterator[Callable[[Any], Any]]:
    rewritten = rewrite_for(graph_def, outputs, target).graph_def
    with sessions.load(Model(rewritten, "the graph")) as session:
        found = map(session.graph.as_graph_element, _kept(graph_def, outputs))
        fetches = [
            t for x in found for t in (x.outputs[:1] if isinstance(x, tf.Operation) else [x])
        ]
        yield lambda feeds: session.run(fetches, feeds)


def _kept(graph_def: Any, outputs: Sequence[str] | None) -> Sequence[str]:
    if outputs is None:
        return [node.name for node in unread_nodes(graph_def)]
    if not outputs:
        raise Error("outputs is empty; leave it out to keep every node that nothing reads")
    return [outputs] if isinstance(outputs, str) else outputs


def module_of(graph_def: Any, outputs: Sequence[str] | None) -> Module:
    if problem := io_extra.missing_op([graph_def]):
        warn_once(f"{problem}. The graph is rewritten around it, with fewer shapes known")
    return Module(graph_def, _kept(graph_def, outputs))


def rewrite_for(graph_def: Any, outputs: Sequence[str] | None, target: Target) -> Result:
    """The result shows single nodes, and its report says which programs they would form."""
    module, written = module_of(graph_def, outputs), []

    def write(report: Report) -> None:
        written.append(module.to_graph_def(rename_functions=True))

    report = compile_module(module, target, Origin.FILE, before_programs=write)
    return Result(written[0], report)
