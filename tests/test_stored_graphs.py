"""What users stored must keep working. The files in stored/ are only ever added to."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from cli_helpers import cli
from google.protobuf import text_format
from helpers import all_nodes, assert_same, data, python, run_graph, v1
from reference import run_here
from tensorflow.core.framework.op_def_pb2 import OpList

from tf_mkl_passes.graph import ops
from tf_mkl_passes.models.model_files import read_model
from tf_mkl_passes.ops import LIBRARY_OPS

pytestmark = pytest.mark.blocked

STORED = Path(__file__).with_name("stored")
RANKING_FEEDS = {"ids:0": [[-1, 0, 4], [2, 0, 0]], "words:0": ["a", "bc", "def"]}
RANKING_FEEDS |= {"splits:0": [0, 0, 3], "weights:0": [0.5, -1, 2]}
RANKING_FEEDS |= {"indices:0": [[1, 0], [1, 1], [1, 2]]}


def stored_pair(prefix, kernels):
    """An original graph and its stored rewrite, which must hold these kernels."""
    original, stored = (
        v1.GraphDef.FromString((STORED / f"{prefix}{form}.pb").read_bytes())
        for form in ("original", "rewritten")
    )
    assert kernels <= {node.op for node in stored.node}
    return original, stored


def test_definitions_only_gain_attributes_with_defaults():
    released = text_format.Parse((STORED / "ops.pbtxt").read_text(), OpList()).op
    assert {op.name for op in released} == LIBRARY_OPS, "add the new op to ops.pbtxt"
    for old in released:
        new = ops.definition(old.name)
        assert (new.input_arg, new.output_arg) == (old.input_arg, old.output_arg)
        assert all(attr in new.attr for attr in old.attr), old.name
        assert all(attr in old.attr or attr.HasField("default_value") for attr in new.attr)


def test_a_stored_graph_gives_what_its_original_does():
    original, stored = stored_pair(
        "", {"_MklBlockedConvChain", "_MklInputConversion", "_MklAttention"}
    )
    feeds = {"x:0": np.sin(np.arange(2 * 8 * 8 * 3, dtype=np.float32)).reshape(2, 8, 8, 3)}
    assert_same(run_graph(original, "y:0", feeds), run_graph(stored, "y:0", feeds))


@pytest.mark.parametrize("shape", [(2, 8, 6), (1, 1, 6)])
def test_a_stored_sequence_model_gives_what_its_original_does(shape):
    original, stored = stored_pair(
        "sequence_", {"_MklRecurrence", "_MklProjections", "_MklGroupNorm", "_MklResize"}
    )
    feeds = {"x:0": np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)}
    assert_same(run_graph(original, "y:0", feeds), run_graph(stored, "y:0", feeds))


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_a_stored_decoder_gives_its_stored_answers(precision):
    """The lower precisions hold their weights packed in blocks."""
    stored = v1.GraphDef.FromString((STORED / f"decoder_{precision}.pb").read_bytes())
    answers = np.load(STORED / "decoder_answers.npz")
    assert {"_MklLoop", "_MklBlockDense", "_MklMostLikely"} <= {n.op for n in all_nodes(stored)}
    tokens, total = run_graph(stored, ["tokens:0", "total:0"], {"ids:0": answers["ids"]})
    np.testing.assert_array_equal(tokens, answers[f"{precision} tokens"])
    # Another CPU's sums may round an input of a lower precision the other way.
    tolerance = {"float32": 1e-4, "int8": 1e-3, "int4": 2e-2}[precision]
    assert np.linalg.norm(total - answers[f"{precision} total"]) < tolerance * np.linalg.norm(total)


@pytest.mark.variables
def test_stored_loops_and_a_loss_give_what_their_original_does():
    original, stored = (
        v1.GraphDef.FromString((STORED / f"loops_{form}.pb").read_bytes())
        for form in ("original", "rewritten")
    )
    kernels = {"_MklRotary", "_MklStockOps", "_MklAppendRows", "_MklReorderRows", "_MklSoftmaxLoss"}
    assert kernels <= {node.op for node in all_nodes(stored)}
    outputs, feeds = [f"y{i}:0" for i in range(4)], [{"x:0": data(3, 2, 9, 8)}]
    assert_same(*(run_here(each, outputs, feeds, setup=["init"]) for each in (original, stored)))


@pytest.mark.parametrize("length", [9, 1])
def test_a_stored_model_with_fusions_gives_what_its_original_does(length):
    original, stored = stored_pair(
        "fusions_", {"_MklFusion", "_MklFusedAttention", "_MklMemo", "_MklResizeBytes"}
    )
    image = np.arange(2 * 5 * 7 * 3, dtype=np.uint8).reshape(2, 5, 7, 3)
    feeds = {"x:0": data(2, length, 8), "image:0": image}
    assert_same(*(run_graph(each, ["y:0", "resized:0"], feeds) for each in (original, stored)))


def test_a_stored_ranking_model_gives_what_its_original_does():
    original, stored = stored_pair(
        "ranking_", {"_MklLookup", "_MklPairwiseDots", "_MklFactorization", "_MklSiblings"}
    )
    assert_same(*(run_graph(each, "y:0", RANKING_FEEDS) for each in (original, stored)))


@pytest.mark.variables
def test_a_stored_model_with_live_tables_gives_what_its_original_does():
    original, stored = stored_pair("live_tables_", {"_MklReadTables"})
    feeds = [{"ids:0": [[11, 0, 4], [2, 0, 0]]}]
    assert_same(*(run_here(each, "y:0", feeds, setup=["init"]) for each in (original, stored)))


@pytest.mark.variables
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("update", {"_MklUpdate"}),
        ("training", {"_MklUpdates", "_MklDropoutMask", "_MklCrossEntropy"}),
    ],
)
def test_a_stored_training_step_gives_what_its_original_does(name, kernels):
    original, stored = stored_pair(f"{name}_", kernels)
    feeds = [{"x:0": data(40, 60)}] * 2
    assert_same(*(run_here(each, "y:0", feeds, setup=["init"]) for each in (original, stored)))


@pytest.mark.parametrize(
    ("version", "kernels"),
    [
        (1, {"_MklBlockedConv", "_MklPackedMatMul"}),
        (2, {"_MklBlockedConv", "_MklPackedMatMul", "_MklProjections"}),
        (3, {"_MklProgram", "_MklLoop", "_MklDense"}),
    ],
)
def test_a_saved_model_of_each_format_runs_and_can_be_rewritten_again(version, kernels, tmp_path):
    stored = STORED / f"saved_model_{version}"
    assert kernels <= {node.op for node in read_model(str(stored)).nodes()}
    cli("rewrite", stored, "-o", tmp_path / "again")
    x = tf.constant(data(3, 4, 4, 3))
    original, *others = map(
        tf.saved_model.load, [STORED / "saved_model_original", stored, tmp_path / "again"]
    )
    for _ in range(2):
        for model in others:
            assert_same(*(each.signatures["serving_default"](x=x) for each in (original, model)))
        for model in (original, *others):
            model.weights[0].assign(model.weights[0] * 2)


@pytest.mark.parametrize("isa", ["ALL", "AVX512_CORE", "AVX2", "SSE41"])
def test_stored_narrow_graphs_give_their_answers_on_each_instruction_set(isa):
    """The int8 one was made with VNNI, so its weights would saturate a careless sum without it."""
    script = """
        import sys, numpy as np, tf_mkl_passes
        from helpers import run_graph, v1
        from narrow_helpers import error
        stored = np.load(f"{sys.argv[1]}/narrow_answers.npz")
        for name in ("int8", "bfloat16"):
            graph_def = v1.GraphDef.FromString(open(f"{sys.argv[1]}/{name}.pb", "rb").read())
            assert {"_MklNarrowConv", "_MklNarrowDense"} <= {node.op for node in graph_def.node}
            actual = run_graph(graph_def, "y:0", {"x:0": stored["x"]})
            within = 2e-3 if name == "int8" else 2**-7  # a tie may round either way
            assert error(stored[name], actual) < within and error(stored["float32"], actual) < 0.03
    """
    python(script, STORED, ONEDNN_MAX_CPU_ISA=isa)
