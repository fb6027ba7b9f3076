"""`generate` of the real libraries. test_decoders.py has the single rules and their limits."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import python

pytestmark = [pytest.mark.blocked, pytest.mark.variables, pytest.mark.slow]

TESTS = Path(__file__).parent
KERAS_HUB = TESTS.with_name("build") / "keras-hub"


def test_keras_hub():
    assert KERAS_HUB.exists(), "run `make build/keras-hub`"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", TESTS / "language_models.py"]
    environment = {**os.environ, "PYTHONPATH": str(KERAS_HUB)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-1000:]


def test_t5_and_whisper_of_hugging_face():
    python("""
        import numpy as np, tensorflow as tf, tf_keras, transformers as hf, tf_mkl_passes as mkl
        from tf_mkl_passes.kernels import plans

        tf_keras.utils.set_random_seed(0)
        t5 = hf.TFT5ForConditionalGeneration(hf.T5Config(
            vocab_size=200, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4,
            decoder_start_token_id=0, initializer_factor=3.0, tie_word_embeddings=False))
        whisper = hf.TFWhisperForConditionalGeneration(hf.WhisperConfig(
            vocab_size=200, num_mel_bins=8, encoder_layers=1, decoder_layers=2, d_model=64,
            encoder_attention_heads=4, decoder_attention_heads=4, encoder_ffn_dim=128,
            decoder_ffn_dim=128, max_source_positions=15, max_target_positions=40, pad_token_id=0,
            bos_token_id=1, eos_token_id=2, decoder_start_token_id=1, begin_suppress_tokens=[3, 2],
            suppress_tokens=[7, 8], init_std=0.3))
        whisper.build_in_name_scope()
        for weight in whisper.weights:  # or else it would repeat one token
            if "decoder/embed_positions" in weight.name:
                weight.assign(tf.random.normal(weight.shape) * 5)
        texts = tf.constant([[5, 8, 9, 33, 1], [71, 4, 1, 0, 0]])
        for model, x in [(t5, texts), (whisper, tf.random.normal((2, 8, 30)))]:
            model.build_in_name_scope()
            mask = {"attention_mask": tf.sign(x)} if model is t5 else {}
            generate = lambda x: model.generate(x, max_new_tokens=12, **mask)
            expected, before = tf.function(generate)(x), plans.runs()
            assert len(np.unique(expected)) > 3, expected
            if model is t5:
                actual = mkl.function(generate)(x)
            else:
                mkl.enable()
                actual = tf.function(lambda x: generate(x))(x)
            np.testing.assert_array_equal(actual, expected)
            ran = plans.runs() - before
            assert ran["attention in place"] >= 2 * 2 * 10 and ran["block product"], ran
            assert ran["cache copy"] <= 8, ran
    """)
