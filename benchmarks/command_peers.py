"""What `benchmarks.commands` sets beside hpcopt. Each is a process of its own, and imports only what it needs."""

import json
import os
import sys
from itertools import islice
from pathlib import Path


def _rows(path: str) -> list[list[int]]:
    return [json.loads(line)["input_ids"] for line in Path(path).read_text().splitlines()]


def generate(model: str, prompts: str, tokens: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    loaded.generate(torch.tensor(_rows(prompts)), max_new_tokens=int(tokens), do_sample=True, top_k=0)


def evaluate(model: str, rows: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    with torch.inference_mode():
        for batch in torch.tensor(_rows(rows)).split(4):
            loaded(batch, labels=batch, use_cache=False)


def tokenise(vocabulary: str, data: str) -> None:
    """It stores nothing."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
    with Path(data).open() as file:
        while texts := [json.loads(line)["text"] for line in islice(file, 256)]:
            _ = [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def write(path: str, nbytes: str) -> None:
    piece = os.urandom(1 << 22)
    with Path(path).open("wb") as file:
        for _ in range(int(nbytes) // len(piece)):
            file.write(piece)
        os.fsync(file.fileno())


def load_and_store(source: str, path: str) -> None:
    """As a resume and a save must: all of it is in memory at once."""
    import numpy as np

    with Path(path).open("wb") as file:
        file.write(np.fromfile(source, np.uint8).data)
        os.fsync(file.fileno())


def read_memory(nbytes: str, times: str) -> None:
    """On all cores, through NumPy's BLAS."""
    import numpy as np

    matrix = np.ones((int(nbytes) // 4096, 1024), np.float32)
    for _ in range(int(times)):
        matrix @ matrix[0]


def gguf(config_path: str, path: str) -> None:
    """A Llama of that shape for llama-bench, in fp16. Its speed does not depend on the values."""
    import numpy as np
    from gguf import GGUFWriter

    config, out = json.loads(Path(config_path).read_text()), GGUFWriter(path, "llama")
    hidden, inner, heads = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    keys = hidden // heads * config["num_key_value_heads"]
    out.add_tokenizer_model("none")
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    sizes = {
        "vocab_size": config["vocab_size"],
        "context_length": 8192,
        "block_count": config["num_hidden_layers"],
    }
    sizes |= {"embedding_length": hidden, "feed_forward_length": inner, "attention.head_count": heads}
    for name, size in (sizes | {"attention.head_count_kv": config["num_key_value_heads"]}).items():
        out.add_uint32(f"llama.{name}", size)
    layer = dict.fromkeys(("attn_norm", "ffn_norm"), (hidden,)) | dict.fromkeys(
        ("attn_k", "attn_v"), (keys, hidden)
    )
    layer |= dict.fromkeys(("attn_q", "attn_output"), (hidden, hidden)) | {"ffn_down": (hidden, inner)}
    layer |= dict.fromkeys(("ffn_gate", "ffn_up"), (inner, hidden))
    shapes = {f"blk.{n}.{name}": shape for n in range(sizes["block_count"]) for name, shape in layer.items()}
    shapes |= {"token_embd": (config["vocab_size"], hidden), "output_norm": (hidden,)}
    for name, shape in shapes.items():
        values = np.random.default_rng(0).normal(0, 0.02, shape)
        out.add_tensor(f"{name}.weight", values.astype(np.float16 if shape[1:] else np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
