"""Times keras-hub's `generate` under `enable()` beside llama.cpp, and measures perplexity.

It needs keras-hub's own Keras on the path, as `make bench` arranges.
"""

import argparse
import ctypes
import functools
import gc
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

import huggingface_hub
import keras_hub
import llama_cpp
import numpy as np
import tensorflow as tf
import tokenizers

import tf_mkl_passes as mkl
from tf_mkl_passes.verify.timing import speed_up

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOPICS = ("objects", "execmodel", "naming", "exceptions", "import", "types")
_NEW_TOKENS, _PASSAGES, _PASSAGE_TOKENS, _BLOCK = 32, 8, 256, 32


def _text(checkpoint: Path) -> np.ndarray:
    """Some of Python's documentation, as tokens."""
    text = " ".join(word for name in _TOPICS for word in topics[name].split())
    return np.int32(
        tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(text).ids
    )


def _generator(model: Any, prompt: np.ndarray) -> Callable[[int], np.ndarray]:
    """A new `generate`, which stops at the given token and returns the new ones."""
    model.compile(sampler="greedy", jit_compile=False)
    ids = np.pad(prompt, (0, _NEW_TOKENS))[None]
    inputs = {"token_ids": ids, "padding_mask": np.arange(ids.size)[None] < prompt.size}
    return lambda stop: model.generate(inputs, stop_token_ids=(tf.constant(stop),))["token_ids"][
        0, prompt.size :
    ]


def _seconds(generate: Callable[[int], np.ndarray], first_token: int) -> tuple[float, float]:
    """The time of the request, and of a token. A request that stops at once times the prompt."""
    start = time.perf_counter()
    generate(first_token)
    middle = time.perf_counter()
    generate(-1)
    whole = time.perf_counter() - middle
    return whole, (whole - (middle - start)) / (_NEW_TOKENS - 1)


def _peer_seconds(file: Path, prompt: int) -> tuple[float, float]:
    reading, token = llama_cpp.seconds(file, prompt, _NEW_TOKENS, len(os.sched_getaffinity(0)))
    return reading + (_NEW_TOKENS - 1) * token, token  # its prompt's pass gives the first token


def speed(model: Any, checkpoint: Path, options: argparse.Namespace, folder: Path) -> None:
    print("| Prompt | | Token ms | llama.cpp | Speed-up | Request ms | llama.cpp | Speed-up |")
    for length in options.prompt or (128, 1024):
        prompt = _text(checkpoint)[:length]
        for precision in options.precision or llama_cpp.FORMATS:
            mkl.enable(config=mkl.Config(precision=precision))
            tokens = (generate := _generator(model, prompt))(-1)
            mkl.disable()
            contenders = [functools.partial(_seconds, generate, int(tokens[0]))]
            if llama_cpp.is_installed():
                file = llama_cpp.model_file(checkpoint, precision, folder)
                contenders.append(functools.partial(_peer_seconds, file, length))
            times = np.array([[each() for each in contenders] for _ in range(options.rounds)])
            cells = []
            for ours, *peer in times.T[::-1]:
                cells += [f"{statistics.median(each) * 1e3:.1f}" for each in (ours, *peer)]
                cells += [f"{speed_up(peer[0], ours):.2f}"] if peer else ["not installed", ""]
            print("|", " | ".join([str(length), precision, *cells]), "|", flush=True)
            if precision == "float32" and not np.array_equal(_generator(model, prompt)(-1), tokens):
                raise SystemExit("the tokens are not stock's")


def _resident_megabytes() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def memory(model: Any, checkpoint: Path, precision: str | None, length: int) -> None:
    """How much three requests add to the process, with the trace. No precision means stock."""
    before = _resident_megabytes()
    if precision:
        mkl.enable(config=mkl.Config(precision=precision))
    generate = _generator(model, _text(checkpoint)[:length])
    for _ in range(3):
        generate(-1)
    print(f"| {precision or 'stock'} | {_resident_megabytes() - before:.0f} MB |")


def _rounded_plainly(matrix: np.ndarray, bits: int) -> np.ndarray:
    """As Q8_0 and Q4_0 round: each block gets the scale that just fits its largest weight."""
    blocks = matrix.reshape(-1, _BLOCK, matrix.shape[1])
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1)
    steps = np.float32(np.float16(peaks / (-8 if bits == 4 else 127)))
    levels = np.rint(np.divide(blocks, steps, np.zeros_like(blocks), where=steps != 0))
    return (np.clip(levels, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1) * steps).reshape(matrix.shape)


def perplexity(model: Any, checkpoint: Path) -> None:
    passages = _text(checkpoint)[: _PASSAGES * _PASSAGE_TOKENS].reshape(_PASSAGES, 1, -1)

    def inputs(ids: Any) -> dict[str, Any]:
        return {"token_ids": ids, "padding_mask": tf.ones_like(ids, tf.bool)}

    def measure(logits_of: Callable[[Any], Any]) -> str:
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits
        losses = [loss(ids[:, 1:], logits_of(tf.constant(ids))[:, :-1]) for ids in passages]
        return f"{np.exp(np.mean(losses)):.3f}"

    hidden = tf.function(lambda ids: model.backbone(inputs(ids)))
    head = model.backbone.token_embedding.embeddings.numpy().T
    kernels = [(each, each.numpy()) for each in model.weights if each.name == "kernel"]
    print("| Perplexity | Ours | Plain rounding |")
    print(f"| float32 | {measure(lambda ids: hidden(ids) @ head)} | |")
    for bits in (8, 4):
        config = mkl.Config(precision=f"int{bits}")
        ours = measure(mkl.function(lambda ids: model(inputs(ids)), config=config))
        for kernel, array in kernels:
            depth = array[..., 0].size if "attention_output" in kernel.path else len(array)
            kernel.assign(_rounded_plainly(array.reshape(depth, -1), bits).reshape(array.shape))
        rounded = tf.constant(_rounded_plainly(head, bits))
        plain = measure(lambda ids, rounded=rounded: hidden(ids) @ rounded)
        print(f"| int{bits} | {ours} | {plain} |", flush=True)
        for kernel, array in kernels:
            kernel.assign(array)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--part",
        choices=["speed", "perplexity", "memory"],
        help="memory needs a process for each precision, and measures stock without one",
    )
    parser.add_argument("--precision", action="append", choices=llama_cpp.FORMATS)
    parser.add_argument("--prompt", action="append", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--files", type=Path, help="a folder that keeps llama.cpp's model files")
    parser.add_argument(
        "--full-mantissas",
        action="store_true",
        help="scale the weights a little, so that float32 cannot keep them as bfloat16",
    )
    options = parser.parse_args()
    checkpoint = Path(
        huggingface_hub.snapshot_download(_MODEL, allow_patterns=["*.json", "model.safetensors"])
    )
    backbone = keras_hub.models.Llama3Backbone.from_preset(str(checkpoint))
    model = keras_hub.models.Llama3CausalLM(backbone, preprocessor=None)
    for weight in model.weights if options.full_mantissas else ():
        weight.assign(weight * 1.0001)
    if options.part == "memory":
        return memory(
            model, checkpoint, (options.precision or [None])[0], (options.prompt or [1024])[0]
        )
    if options.part != "speed":
        perplexity(model, checkpoint)
    if options.part != "perplexity":
        with tempfile.TemporaryDirectory() as folder:
            speed(model, checkpoint, options, options.files or Path(folder))


if __name__ == "__main__":
    main()
