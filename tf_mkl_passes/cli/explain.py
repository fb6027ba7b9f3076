from typing import Any

import click

from ..base.errors import Error
from . import common
from .running import cases_for, model_pair, running_options

_NAMES_SHOWN = 3


@click.command()
@click.argument("model")
@common.html_option
@common.json_option
@click.option("--all", "everything", is_flag=True, help="Print every node's name, not a few.")
@click.option("--no-timing", is_flag=True, help="Do not run the model.")
@common.rewriting_options
@running_options
def explain(model: str, html_path: str | None, json_path: str | None, **options: Any) -> None:
    """Show what the passes do to a model, and what they leave alone.

    For each op it says what runs it: this package's own loops, oneDNN or stock TensorFlow.
    """
    common.begin()
    with model_pair(model, None, options, single_nodes=True) as (original, rewritten, report):
        from ..explain import page, summary
        from ..models.saving import write_report
        from ..verify import bench

        assert report is not None
        meta_graph, timing = 0, summary.Timing(problem="--no-timing was given")
        try:
            if not options["no_timing"]:
                case = cases_for(original, rewritten, options)[0]
                meta_graph = case[0].meta_graph
                times = bench.node_times(original, rewritten, case, options["timeout"])
                timing = summary.Timing(times)
        except Error as error:
            if options["inputs_path"] or options["signature"]:
                raise
            timing = summary.Timing(problem=str(error))
    graph_def = rewritten.graph_defs[meta_graph]
    explanation = summary.Explanation.of(graph_def, report, timing)

    def cell(content: object) -> object:
        if not isinstance(content, list):
            return content
        hidden = 0 if options["everything"] else max(0, len(content) - _NAMES_SHOWN)
        return "\n".join(
            content[: len(content) - hidden] + [f"and {hidden} more (--all)"] * bool(hidden)
        )

    for table in summary.tables(explanation):
        common.print_table(table.columns, [map(cell, row) for row in table.rows], table.title)
    click.echo(summary.headline(explanation))
    common.write_json(json_path, explanation.to_dict())
    if html_path:
        write_report(html_path, page.report_page(model, graph_def, explanation))
