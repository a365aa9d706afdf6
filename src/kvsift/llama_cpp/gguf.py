"""What a GGUF file says of its model, read without loading the weights."""

import ctypes
import hashlib
import math
import os
import secrets
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.errors import KvsiftError
from kvsift.llama_cpp.files import locate
from kvsift.llama_cpp.library import api, ggml, load_model, logged_error, row_bytes, type_name
from kvsift.llama_cpp.trial import require_loadable

_READ_BYTES = 2**22
_SAMPLED_BYTES = 1024
_CONTROL_TOKEN = 3


class _OpenParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


_open = ggml("gguf_init_from_file", c_void_p, c_char_p, _OpenParams)
_close = ggml("gguf_free", None, c_void_p)
_data_offset = ggml("gguf_get_data_offset", c_size_t, c_void_p)
_find_key = ggml("gguf_find_key", c_int64, c_void_p, c_char_p)
_array_length = ggml("gguf_get_arr_n", c_size_t, c_void_p, c_int64)
_array = ggml("gguf_get_arr_data", POINTER(ctypes.c_int32), c_void_p, c_int64)
_tensor_count = ggml("gguf_get_n_tensors", c_int64, c_void_p)
_tensor_name = ggml("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
_tensor_shape = ggml("gguf_get_tensor_ne", POINTER(c_int64), c_void_p, c_int64)
_tensor_type = ggml("gguf_get_tensor_type", c_int, c_void_p, c_int64)
_tensor_offset = ggml("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("sizes", c_int64 * 2),
        ("block_bytes", c_size_t),
        ("is_quantised", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


_traits = ggml("ggml_get_type_traits", POINTER(_TypeTraits), c_int)


def dequantised(rows: Tensor, ggml_type: int) -> Tensor:
    """Returns float32 [count, width] for [count, any] rows in one of ggml's types."""
    rows = rows.contiguous()
    if ggml_type == api.GGML_TYPE_F32:
        return rows.view(torch.float32)
    traits = _traits(ggml_type).contents
    width = rows.shape[1] * rows.itemsize // traits.block_bytes * traits.sizes[0]
    result = torch.empty(len(rows), width, dtype=torch.float32, device="cpu")
    traits.to_float(rows.data_ptr(), result.data_ptr(), result.numel())
    return result


class StoredTensor(NamedTuple):
    path: Path
    offset: int
    type: int
    shape: tuple[int, ...]
    """Four sizes, with a row's length first."""

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.type, self.shape[0])

    @property
    def nbytes(self) -> int:
        return self.row_bytes * math.prod(self.shape[1:])

    def read(self, start: int, count: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            return file.read(min(count, self.nbytes - start))

    def rows(self, indices: list[int]) -> Tensor:
        """Returns these rows in float32."""
        size = self.row_bytes
        data = bytearray().join(self.read(index * size, size) for index in indices)
        return dequantised(torch.frombuffer(data, dtype=torch.uint8).view(-1, size), self.type)


class GgufFile:
    """A model that llama.cpp has shown it can load, in one file or several."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.parts, self.commit = locate(name, revision)
        require_loadable(self.parts[0], name)
        model = load_model(os.fsencode(self.parts[0]), vocab_only=True, n_gpu_layers=0)
        if model is None:
            raise KvsiftError(f"llama.cpp cannot load {name!r}: {logged_error()}.")
        weakref.finalize(self, api.llama_model_free, model)
        self.vocabulary = api.llama_model_get_vocab(model)
        """llama.cpp's tokenizer, which lives as long as this object."""
        self.metadata = dict(_metadata(model))
        """Every setting that is not an array, as text."""
        self.architecture = self.metadata["general.architecture"]
        self.layers = self.setting("block_count") - self.setting("nextn_predict_layers")
        self.tensors = {name: tensor for part in self.parts for name, tensor in _tensors(part)}
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())
        self._modified = self._modification_times()

    @cached_property
    def checksum(self) -> str:
        """A digest of every byte of the weights. It is random if the file has since changed."""
        checksum = 0
        with suppress(OSError):
            for _, tensor in sorted(self.tensors.items()):
                for start in range(0, tensor.nbytes, _READ_BYTES):
                    checksum = zlib.crc32(tensor.read(start, _READ_BYTES), checksum)
            if self._modification_times() == self._modified:
                return f"{self.digest} {checksum}"
        return secrets.token_hex()

    def _modification_times(self) -> list[int]:
        return [part.stat().st_mtime_ns for part in self.parts]

    @property
    def control_tokens(self) -> set[int]:
        """The tokens that the file marks as special. llama.cpp unmarks some, such as gpt-oss's."""
        with _header(self.parts[0]) as header:
            if (key := _find_key(header, b"tokenizer.ggml.token_type")) < 0:
                return set()
            kinds = _array(header, key)[: _array_length(header, key)]
        return {id for id, kind in enumerate(kinds) if kind == _CONTROL_TOKEN}

    def setting(self, name: str) -> int:
        """Returns a whole-number setting of the architecture, or 0 if it has none."""
        text = self.metadata.get(f"{self.architecture}.{name}", "")
        return int(text) if text.isdecimal() else 0

    @property
    def quantisation(self) -> str:
        """The type that holds most of the weights, such as "q4_K"."""
        types = {tensor.type for tensor in self.tensors.values()}
        sizes = {t: sum(x.nbytes for x in self.tensors.values() if x.type == t) for t in types}
        return type_name(max(sorted(types), key=sizes.__getitem__)).decode()

    @cached_property
    def digest(self) -> str:
        """Changes with the model's settings or any weight, however the file is named or split."""
        prefix = f"{self.architecture}."
        settings = sorted(item for item in self.metadata.items() if item[0].startswith(prefix))
        digest = hashlib.sha256(repr(settings).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name} {tensor.type} {tensor.shape}".encode())
            for start in 0, tensor.nbytes // 2:
                digest.update(tensor.read(start, _SAMPLED_BYTES))
        return digest.hexdigest()


def _metadata(model: int) -> Iterator[tuple[str, str]]:
    for index in range(api.llama_model_meta_count(model)):
        texts = []
        for read in api.llama_model_meta_key_by_index, api.llama_model_meta_val_str_by_index:
            buffer = ctypes.create_string_buffer(read(model, index, None, 0) + 1)
            read(model, index, buffer, len(buffer))
            texts.append(buffer.value.decode(errors="replace"))
        yield texts[0], texts[1]


@contextmanager
def _header(path: Path) -> Iterator[int]:
    if not (header := _open(os.fsencode(path), _OpenParams(no_alloc=True))):
        raise KvsiftError(f"llama.cpp cannot read {path}: {logged_error()}.")
    try:
        yield header
    finally:
        _close(header)


def _tensors(path: Path) -> Iterator[tuple[str, StoredTensor]]:
    with _header(path) as header:
        for index in range(_tensor_count(header)):
            offset = _data_offset(header) + _tensor_offset(header, index)
            shape = tuple(_tensor_shape(header, index)[:4])
            tensor = StoredTensor(path, offset, _tensor_type(header, index), shape)
            yield _tensor_name(header, index).decode(errors="replace"), tensor
