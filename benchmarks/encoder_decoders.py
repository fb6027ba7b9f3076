"""Times `generate` of Hugging Face's T5 and Whisper under `enable()`, beside CTranslate2.

Each contender has its own process, decodes greedily, and must make the same tokens as stock.
"""

import contextlib
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

import numpy as np
import transformers

_MODELS = {"t5": "google-t5/t5-small", "whisper": "openai/whisper-tiny"}
_PROMPT = (
    "translate English to German: A class definition is an executable statement that may use and "
    "define names. These references follow the normal rules for name resolution, with one "
    "exception."
)
# The start of a transcript, in English, without time stamps.
_WHISPER_PROMPT = [50258, 50259, 50359, 50363]
_NEW_TOKENS, _ROUNDS, _TIMEOUT_SECONDS = 20, 7, 600

Generate = Callable[[], list[int]]


def _input(name: str) -> np.ndarray:
    if name == "t5":
        return np.int32(
            transformers.AutoTokenizer.from_pretrained(_MODELS[name])([_PROMPT]).input_ids
        )
    return 0.3 * np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)


def _tensorflow(name: str, is_rewritten: bool) -> Generate:
    import tensorflow as tf

    import tf_mkl_passes as mkl

    x, count = tf.constant(_input(name)), _NEW_TOKENS
    if name == "t5":
        model = transformers.TFT5ForConditionalGeneration.from_pretrained(_MODELS[name])
        options = {"attention_mask": tf.ones_like(x)}
    else:
        model = transformers.TFWhisperForConditionalGeneration.from_pretrained(_MODELS[name])
        count += len(_WHISPER_PROMPT) - 1  # it makes the prompt's tokens one by one too
        options = {"suppress_tokens": [model.config.eos_token_id], "begin_suppress_tokens": None}
    if is_rewritten:
        mkl.enable()
    generate = tf.function(lambda x: model.generate(x, max_new_tokens=count, **options))
    return lambda: generate(x).numpy()[0, -_NEW_TOKENS:].tolist()


def _ctranslate2(name: str) -> Generate:
    import ctranslate2

    class Converter(ctranslate2.converters.TransformersConverter):
        def load_model(self, model_class: Any, name: str, **options: Any) -> Any:
            return model_class.from_pretrained(name)  # its options are for a later transformers

    threads, x = len(os.sched_getaffinity(0)), _input(name)
    with tempfile.TemporaryDirectory() as folder:
        Converter(_MODELS[name]).convert(folder, force=True)
        kind = ctranslate2.Translator if name == "t5" else ctranslate2.models.Whisper
        model = kind(folder, compute_type="float32", intra_threads=threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODELS[name])

    def translate() -> list[int]:
        words = tokenizer.convert_ids_to_tokens(x[0])
        (result,) = model.translate_batch([words], beam_size=1, max_decoding_length=_NEW_TOKENS)
        return tokenizer.convert_tokens_to_ids(result.hypotheses[0])

    def transcribe() -> list[int]:
        (result,) = model.generate(
            ctranslate2.StorageView.from_array(x),
            [_WHISPER_PROMPT],
            beam_size=1,
            max_length=2 * _NEW_TOKENS,  # it makes at most half as many
            suppress_blank=False,
            suppress_tokens=[tokenizer.eos_token_id],
        )
        return result.sequences_ids[0]

    return translate if name == "t5" else transcribe


@functools.cache
def _loaded(name: str, contender: str) -> Generate:
    return (
        _ctranslate2(name)
        if contender == "CTranslate2"
        else _tensorflow(name, contender == "enable")
    )


def _run(name: str, contender: str) -> tuple[float, list[int]]:
    generate = _loaded(name, contender)
    time.sleep(0.1)  # the last contender's threads stop spinning
    start = time.perf_counter()
    tokens = generate()
    return time.perf_counter() - start, tokens


def compare(name: str) -> None:
    with contextlib.ExitStack() as stack:
        workers = {
            contender: stack.enter_context(
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            )
            for contender in ("stock", "CTranslate2", "enable")
        }
        rounds = [
            [
                worker.submit(_run, name, each).result(_TIMEOUT_SECONDS)
                for each, worker in workers.items()
            ]
            for _ in range(2 + _ROUNDS)
        ]
    if len({tuple(tokens) for _, tokens in rounds[-1]}) != 1:
        raise SystemExit(f"{name}: the tokens differ: {rounds[-1]}")
    times = np.array([[seconds for seconds, _ in each] for each in rounds[2:]])
    cells = [f"{each * 1e3:.0f}" for each in np.median(times, 0)]
    ratio = statistics.median(times[:, 1] / times[:, 2])
    print("|", " | ".join([_MODELS[name], *cells, f"{ratio:.2f}"]), "|", flush=True)


if __name__ == "__main__":
    print("| | stock ms | CTranslate2 ms | enable ms | enable over CTranslate2 |")
    for chosen in sys.argv[1:] or _MODELS:
        compare(chosen)
