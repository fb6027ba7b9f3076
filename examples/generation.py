"""Text from a language model. With keras-hub installed, `model.generate` needs only `enable()`.

This tiny GPT-2 of Hugging Face has random weights, so that nothing is downloaded. It needs the
`hf` extra.
"""

import tensorflow as tf
from transformers import GPT2Config, TFGPT2LMHeadModel

import tf_mkl_passes as mkl

config = GPT2Config(vocab_size=500, n_embd=64, n_layer=1, n_head=4, eos_token_id=0, pad_token_id=0)
model = TFGPT2LMHeadModel(config)
model.build_in_name_scope()


@mkl.function(config=mkl.Config(precision="int8"))
def generate(ids):
    return model.generate(ids, attention_mask=tf.ones_like(ids), max_new_tokens=16)


prompt = tf.constant([[464, 20, 318]])
print(generate(prompt).numpy())
print(generate.explain(prompt).report)
