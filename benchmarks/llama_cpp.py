"""llama.cpp as a peer: writes its model files, and runs `llama-bench`."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np

_TENSORS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
FORMATS = {"float32": "F32", "int8": "Q8_0", "int4": "Q4_0"}


def is_installed() -> bool:
    return bool(shutil.which("llama-bench") and shutil.which("llama-quantize"))


def _write_float32(checkpoint: Path, path: Path) -> None:
    """Converts a Hugging Face Llama with a tied head. `llama-bench` needs no tokenizer."""
    import gguf
    import ml_dtypes  # noqa: F401  # it gives NumPy the checkpoint's bfloat16
    from safetensors.numpy import load_file

    config = json.loads((checkpoint / "config.json").read_text(encoding="utf-8"))
    weights = load_file(checkpoint / "model.safetensors")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    writer.add_tensor("token_embd.weight", np.float32(weights["model.embed_tokens.weight"]))
    writer.add_tensor("output_norm.weight", np.float32(weights["model.norm.weight"]))
    for layer in range(config["num_hidden_layers"]):
        for theirs, name in _TENSORS.items():
            array = np.float32(weights[f"model.layers.{layer}.{theirs}.weight"])
            if name in ("attn_q", "attn_k"):  # llama.cpp rotates neighbours, and not halves
                half = config["hidden_size"] // config["num_attention_heads"] // 2
                array = (
                    array.reshape(-1, 2, half, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
                )
            writer.add_tensor(f"blk.{layer}.{name}.weight", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def model_file(checkpoint: Path, precision: str, folder: Path) -> Path:
    whole, path = folder / "F32.gguf", folder / f"{FORMATS[precision]}.gguf"
    if not whole.exists():
        _write_float32(checkpoint, whole)
    if not path.exists():
        command = ["llama-quantize", str(whole), str(path), FORMATS[precision]]
        subprocess.run(command, check=True, capture_output=True, timeout=600)
    return path


def seconds(model: Path, prompt: int, new: int, threads: int) -> tuple[float, float]:
    """The time of the prompt, and of each new token after it."""

    def run(*options: object) -> float:
        command = ["llama-bench", "-m", model, "-t", threads, "-r", 1, "-o", "json", *options]
        done = subprocess.run([*map(str, command)], check=True, capture_output=True, timeout=600)
        return float(json.loads(done.stdout)[0]["avg_ns"]) / 1e9

    return run("-p", prompt, "-n", 0), run("-p", 0, "-n", new, "-d", prompt) / new
