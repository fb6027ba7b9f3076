"""keras-hub's models at a tiny size. test_generation.py runs this file with keras-hub's Keras."""

import logging
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from cli_helpers import cli
from helpers import all_nodes
from keras_hub import models, samplers

import tf_mkl_passes as mkl
from tf_mkl_passes.kernels import plans
from tf_mkl_passes.models.model_files import read_model
from tf_mkl_passes.targets import programs

LAYERS, LENGTH, WORDS = 2, 20, 200
SAMPLERS = {
    "greedy": lambda: "greedy",
    "beam": lambda: samplers.BeamSampler(num_beams=3),
    "top_k": lambda: samplers.TopKSampler(seed=3),
    "top_p": lambda: samplers.TopPSampler(p=0.8, seed=3),
}


def tiny(name, dtype=None):
    sizes = {"vocabulary_size": WORDS, "num_layers": LAYERS, "hidden_dim": 64}
    sizes |= {"intermediate_dim": 128, "dtype": dtype}
    heads = {"num_query_heads": 4, "num_key_value_heads": 2}
    backbone, task, more = {
        "llama": (models.Llama3Backbone, models.Llama3CausalLM, heads),
        "qwen": (models.QwenBackbone, models.QwenCausalLM, heads),
        "gemma": (models.GemmaBackbone, models.GemmaCausalLM, heads | {"head_dim": 16}),
        "gpt2": (models.GPT2Backbone, models.GPT2CausalLM, {"num_heads": 4}),
    }[name]
    model, random = (
        task(backbone=backbone(**sizes, **more), preprocessor=None),
        np.random.default_rng(0),
    )
    for weight in model.weights:
        noise = random.standard_normal(weight.shape)
        weight.assign(noise * 0.15 if noise.ndim > 1 else np.float32(weight) + noise * 0.1)
    if name == "gemma":  # it scales its embeddings up, and would only repeat its last token
        table = model.backbone.token_embedding.embeddings
        table.assign(table / 8)
    return model


def prompts(*lengths):
    mask = np.arange(LENGTH) < np.array(lengths)[:, None]
    ids = np.random.default_rng(sum(lengths)).integers(3, WORDS, mask.shape, np.int32) * mask
    return {"token_ids": tf.constant(ids, tf.int32), "padding_mask": tf.constant(mask)}


def generator(model, sampler="greedy"):
    """A new function, whose sampler starts from its seed."""
    model.compile(sampler=SAMPLERS[sampler](), jit_compile=False)
    return lambda inputs: model.generate_step(inputs, (1,))["token_ids"]


def stock_tokens(model, inputs, sampler="greedy"):
    tokens = tf.function(generator(model, sampler))(inputs)
    assert len({*tokens.numpy()[:, 9:].ravel()}) > 3  # they depend on the prompts
    return tokens


def formats_in(graph_def):
    nodes = (node for node in all_nodes(graph_def) if node.op == "_MklBlockDense")
    return {tuple(name.decode() for name in node.attr["formats"].list.s) for node in nodes}


@pytest.mark.parametrize(
    ("name", "way", "sampler"),
    [
        ("llama", "enable", "beam"),
        ("llama", "any shape", "top_k"),
        ("gemma", "enable", "greedy"),
        ("gemma", "frozen", "top_p"),
        ("qwen", "enable", "top_k"),
        ("qwen", "live", "beam"),
        ("gpt2", "enable", "top_p"),
        ("gpt2", "live", "greedy"),
    ],
)
def test_tokens_are_stocks_and_caches_are_written_in_place(name, way, sampler, grappler):
    model, inputs = tiny(name), prompts(9, 6)
    expected, before = stock_tokens(model, inputs, sampler), plans.runs()
    if way == "enable":
        reports = grappler()
        model.compile(sampler=SAMPLERS[sampler](), jit_compile=False)
        actual, report = model.generate(inputs, stop_token_ids=(1,))["token_ids"], reports[-1]
    else:
        specs = [{key: tf.TensorSpec([None, None], x.dtype) for key, x in inputs.items()}]
        signature = specs if way == "any shape" else None
        fast = mkl.function(
            generator(model, sampler), freeze=way == "frozen", input_signature=signature
        )
        actual, report = fast(inputs), fast.explain(inputs).report
    np.testing.assert_array_equal(actual, expected)
    ran, ops = plans.runs() - before, Counter(report.ops_after)
    assert ops["_MklAttention"] >= LAYERS and not ops["Einsum"] + ops["BatchMatMulV2"]
    assert not ran["dense"]  # the prompt's pass takes the loop's packed weights
    assert (sampler == "beam" or not ops["Tile"]) and not ops["_MklToTf"]
    assert ran["attention in place"] >= LAYERS * (LENGTH - 9)
    # A cache is copied for the prompt's pass, for the first token, and for the first beams.
    assert ran["cache copy"] <= (6 if sampler == "beam" else 4) * LAYERS
    assert ran["block product"] <= (LENGTH - 5) * (5 * LAYERS + 1)


def test_a_frozen_model_holds_each_matrix_once():
    model = tiny("llama")
    function = mkl.function(generator(model), freeze=True).get_concrete_function(prompts(9, 6))
    nodes = all_nodes(function.graph.as_graph_def())
    constants = (node.attr["value"].tensor for node in nodes if node.op == "Const")
    sizes = [
        np.size(each) for each in (*map(tf.make_ndarray, constants), *function.captured_inputs)
    ]
    assert 0.9 < sum(size for size in sizes if size > 1000) / model.count_params() <= 1


def test_a_llama_layer_is_five_kernels_and_follows_its_variables():
    model, inputs = tiny("llama"), prompts(9, 6)
    stock, fast = tf.function(generator(model)), mkl.function(generator(model))
    first = fast(inputs)
    result = fast.explain(inputs)
    (body,) = (f for f in result.graph_def.library.function if "mkl_loop_body" in f.signature.name)
    ops = Counter(node.op for node in body.node_def)
    assert (ops["_MklBlockDense"], ops["_MklAttention"]) == (4 * LAYERS + 1, LAYERS)
    assert ops["_MklMostLikely"] == ops["_MklRowLayerNorm"] == 1 and not ops["_MklRotary"]
    assert result.report.simplifications["skip-padding"]
    for weight in model.weights:
        weight.assign(np.flip(weight.numpy(), -1))
    assert np.any(stock(inputs) != first)
    for each in (inputs, prompts(1, 1), prompts(LENGTH, LENGTH), prompts(LENGTH - 1, 2)):
        np.testing.assert_array_equal(fast(each), stock(each))


@pytest.mark.parametrize(
    ("name", "sampler", "options"), [("qwen", "top_k", ["--freeze"]), ("gpt2", "beam", [])]
)
def test_a_stored_model(name, sampler, options, tmp_path):
    model, inputs = tiny(name), prompts(9, 6)
    module = tf.Module()
    generate = generator(model, sampler)
    module.weights = [each.value for each in (*model.weights, *model.sampler.variables)]
    specs = {key: tf.TensorSpec([None, LENGTH], x.dtype, key) for key, x in inputs.items()}
    module.generate = tf.function(generate, input_signature=[specs])
    tf.saved_model.save(module, tmp_path / "stock", module.generate.get_concrete_function())
    cli("rewrite", tmp_path / "stock", "-o", tmp_path / "fast", *options)
    stored = tf.saved_model.load(tmp_path / "fast")
    before = plans.runs()
    for _ in range(2):  # a sampler's seed moves on
        (actual,) = stored.signatures["serving_default"](**inputs).values()
        np.testing.assert_array_equal(actual, module.generate(inputs))
    ops = {node.op for node in programs.with_steps([*read_model(str(tmp_path / "fast")).nodes()])}
    assert {"_MklLoop", "_MklBlockDense", "_MklAttention"} <= ops
    assert (plans.runs() - before)["cache copy"] <= 2 * 6 * LAYERS


@pytest.mark.parametrize(
    ("name", "mode"), [("llama", "int4"), ("llama", "int8"), ("gemma", "int8")]
)
def test_weights_that_keras_has_quantized_stay_narrow(name, mode, grappler):
    model, inputs = tiny(name), prompts(9, 6)
    model.quantize(mode)
    expected, reports, before = stock_tokens(model, inputs), grappler(), plans.runs()
    np.testing.assert_array_equal(tf.function(generator(model))(inputs), expected)
    ran = plans.runs() - before
    assert ran["block product" if mode == "int4" else "int8 product"] >= 4 * LAYERS * (LENGTH - 9)
    assert reports[-1].simplifications["skip-padding"]
    assert not ran["dense"] and ran["attention in place"] >= LAYERS * (LENGTH - 9)
    assert not {"BitwiseAnd", "BatchMatMulV3", "Round"} & {*reports[-1].ops_after}


def test_bfloat16_weights_are_read_as_they_are():
    """The sums are float32, so the tokens are those of a float32 model with the same weights."""
    model, wide, inputs = tiny("llama", "bfloat16"), tiny("llama"), prompts(9, 6)
    wide.set_weights([np.float32(each) for each in model.get_weights()])
    fast = mkl.function(generator(model))
    np.testing.assert_array_equal(fast(inputs)[:, :12], stock_tokens(wide, inputs)[:, :12])
    assert formats_in(fast.explain(inputs).graph_def) == {("bfloat16", "float32")}


def rounded_plainly(matrix, bits):
    """Each 32 rows of a column get the scale that just fits their largest weight."""
    blocks = matrix.reshape(-1, 32, matrix.shape[1])
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1)
    steps = peaks / (-8 if bits == 4 else 127)
    return (np.minimum(np.rint(blocks / steps), 2 ** (bits - 1) - 1) * steps).reshape(matrix.shape)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_lower_precision_errs_no_more_than_plain_rounding(bits):
    model, inputs, config = (
        tiny("llama"),
        prompts(*[LENGTH] * 8),
        mkl.Config(precision=f"int{bits}"),
    )
    fast, exact = mkl.function(lambda x: model(x), freeze=True, config=config), model(inputs)
    ours = np.linalg.norm(fast(inputs) - exact)
    generate = mkl.function(generator(model), config=config)
    assert generate(prompts(9)).shape == (1, LENGTH)
    for function, x in [(fast, inputs), (generate, prompts(9))]:
        assert formats_in(function.explain(x).graph_def) == {(f"int{bits}",)}
    for weight in (
        each for each in model.weights if each.name.endswith(("kernel", "reverse_embeddings"))
    ):
        depth = 64 if "attention_output" in weight.path else weight.shape[0]
        weight.assign(
            rounded_plainly(weight.numpy().reshape(depth, -1), bits).reshape(weight.shape)
        )
    assert 0 < ours <= np.linalg.norm(model(inputs) - exact)


def test_the_log_says_when_xla_has_taken_generate(grappler, caplog):
    model = tiny("gpt2")
    model.compile(sampler="greedy", jit_compile=True)
    grappler()
    model.generate(prompts(9), stop_token_ids=None)
    (record,) = (
        each for each in caplog.records if each.levelno == logging.WARNING and "mkl" in each.name
    )
    assert "generate_step unchanged: XLA compiles it" in record.getMessage()
