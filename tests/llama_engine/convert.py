"""Converts tiny transformers models with llama.cpp's own converter, in a process of its own.

The converter brings its own `gguf` package, and knows tokenizers only by their hashes.
Usage: convert.py LLAMA_CPP_SOURCE FOLDER... It writes FOLDER.gguf, or parts if FOLDER says split.
"""

import json
import sys
from pathlib import Path

source, *folders = map(Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]

import gguf  # noqa: E402
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class  # noqa: E402


def set_vocab(converter):
    writer, kinds = converter.gguf_writer, gguf.TokenType
    saved = json.loads((converter.dir_model / "tokenizer.json").read_text("utf-8"))
    words = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    added = [token["content"] for token in saved["added_tokens"] if token["id"] >= len(words)]
    types = [kinds.CONTROL if word.startswith("<|") else kinds.NORMAL for word in words]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-4o")  # It is one of those that overflow on a long word.
    writer.add_token_list(words + added)
    writer.add_token_types(types + [kinds.USER_DEFINED] * len(added))
    writer.add_token_merges(["<|pad|> <|pad|>"])  # llama.cpp needs one. This one never applies.
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_chat_template((converter.dir_model / "chat_template.jinja").read_text("utf-8"))


for folder in folders:
    hparams = ModelBase.load_hparams(folder, False)
    kind = get_model_class(get_model_architecture(hparams, ModelType.TEXT))
    kind.set_vocab, kind.no_mtp = set_vocab, True
    output, parts = folder.with_suffix(".gguf"), 12 * ("split" in folder.name)
    kind(
        folder, gguf.LlamaFileType.ALL_F32, output, split_max_tensors=parts, model_name="tiny"
    ).write()
