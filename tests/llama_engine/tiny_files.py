"""Tiny random models, each in transformers and as a GGUF file in float32."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from filelock import FileLock

import kvsift
from support.models import byte_tokenizer, tiny
from support.scripted import scripted

SOURCE = Path(os.environ["LLAMA_CPP_SOURCE"])
SMALL = os.environ["SMALL_GGUF"]
ONE_IN_SIX = (["sliding_attention"] * 5 + ["full_attention"]) * 2
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 4,
    "long_factor": [1.0, 2.0, 4.0, 8.0],
    "original_max_position_embeddings": 300,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
# llama.cpp fixes some settings for each architecture, such as Gemma's pattern of layers.
MODELS = {
    "llama": ("llama", {}),
    "split": ("llama", {}),
    "wide": ("llama", {"head_dim": 64, "num_attention_heads": 4, "initializer_range": 0.05}),
    "qwen3": ("qwen3", {"rope_parameters": YARN}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 8}),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 12, "layer_types": ONE_IN_SIX, "query_pre_attn_scalar": 8},
    ),
    "long_window": ("gpt_oss", {"sliding_window": 600}),
    "gemma4": ("gemma4_text", {}),
    "gpt_oss": ("gpt_oss", {}),
    "lfm2": ("lfm2", {}),
    "qwen3_5": (
        "qwen3_5_text",
        {
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention"] * 3 + ["full_attention"],
            "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 0]},
        },
    ),
    "phi3": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 300}),
    "latent": ("deepseek_v3", {}),
    "mamba": ("mamba", {"intermediate_size": 128}),
    "alibi": ("bloom", {"seq_length": 1024}),
    "unloadable": ("llama4_text", {}),
}


@cache
def reference(name):
    family, changes = MODELS[name]
    return tiny(family, **changes)


class Files:
    def __init__(self, folder):
        self.folder, self.load = folder, cache(self._load)
        with FileLock(folder / "lock"):
            if not (done := folder / "done").exists():
                self._convert()
                done.touch()

    def __getitem__(self, name):
        return next(self.folder.glob(f"{name}-00001-of-*.gguf"), self.folder / f"{name}.gguf")

    def _load(self, name, dtype="float32", **options):
        return kvsift.load_gguf(self[name], dtype=dtype, **options)

    def _convert(self):
        for name in MODELS:
            reference(name).save_pretrained(self.folder / name)
            byte_tokenizer().save_pretrained(self.folder / name)
        for part in scripted():
            part.save_pretrained(self.folder / "scripted")
        script = Path(__file__).with_name("convert.py")
        folders = map(self.folder.joinpath, [*MODELS, "scripted"])
        subprocess.run([sys.executable, script, SOURCE, *folders], check=True)
