from __future__ import annotations

import os
import tempfile
from typing import TYPE_CHECKING, Any

import click

from ..base.errors import Error
from . import common, rewriting
from .running import cases_for, running_options

if TYPE_CHECKING:
    from ..explain.summary import Explanation
    from ..models.model_files import Model
    from ..targets.target import Target

_NAMES_SHOWN = 3


def _explained(original: Model, target: Target, options: dict[str, Any]) -> tuple[Any, Explanation]:
    """Returns the rewritten graph as single nodes, and the explanation of it."""
    from ..explain import one_signature
    from ..explain.summary import Explanation, Timing
    from ..models import model_files, saving
    from ..models.signatures import signatures
    from ..verify import bench, inputs

    rewrite = rewriting.rewriter(original, target, options)
    single_nodes, report = rewrite(single_nodes=True)
    common.warn_of_live_variables(report)
    meta_graph, timing = 0, Timing(problem="--no-timing was given")
    with tempfile.TemporaryDirectory() as folder:

        def stored(model: Model, name: str) -> Model:
            saving.save_model(model, path := os.path.join(folder, name))
            return model_files.read_model(path)

        try:
            if not options["no_timing"]:
                forms = stored(rewrite()[0], "whole"), stored(single_nodes, "single")
                case = cases_for(original, forms[1], options)[0]
                meta_graph = case[0].meta_graph
                calls, times = bench.call_and_node_times(original, *forms, case, options["timeout"])
                timing = Timing(times, calls=calls)
        except Error as error:
            if options["inputs_path"] or options["signature"]:
                raise
            timing = Timing(problem=str(error))
    graph_def = single_nodes.graph_defs[meta_graph]
    if name := options["signature"]:
        signature = inputs.chosen(signatures(original, options["outputs"]), name)[0]
        before, graph_def = (
            one_signature.needed_part(
                each.graph_defs[signature.meta_graph], signature.outputs.values()
            )
            for each in (original, single_nodes)
        )
        report = one_signature.report_on(report, before, graph_def)
    return graph_def, Explanation.of(graph_def, report, timing)


@click.command()
@click.argument("model")
@common.html_option
@common.json_option
@click.option("--all", "everything", is_flag=True, help="Print every node's name, not a few.")
@click.option("--no-timing", is_flag=True, help="Do not run the model.")
@common.rewriting_options
@running_options
def explain(model: str, html_path: str | None, json_path: str | None, **options: Any) -> None:
    """Show how much faster a model gets, what still costs most, and why.

    For each op it says what runs it: this package's own loops, oneDNN or stock TensorFlow.
    """
    common.begin()
    target = rewriting.choose_target(options, is_gated=True)
    from ..explain import page, summary
    from ..models.saving import write_report

    with common.open_whole(model) as original:
        graph_def, explanation = _explained(original, target, options)

    def cell(content: object) -> object:
        if not isinstance(content, list):
            return content
        hidden = 0 if options["everything"] else max(0, len(content) - _NAMES_SHOWN)
        return "\n".join(
            content[: len(content) - hidden] + [f"and {hidden} more (--all)"] * bool(hidden)
        )

    def show(table: summary.Table) -> None:
        if table.rows:
            common.print_table(table.columns, [map(cell, row) for row in table.rows], table.title)

    click.echo(summary.verdict(explanation))
    show(summary.largest_costs(explanation))
    click.echo(summary.headline(explanation))
    for table in summary.tables(explanation):
        show(table)
    common.write_json(json_path, explanation.to_dict())
    if html_path:
        write_report(html_path, page.report_page(model, graph_def, explanation))
