"""Files of float32 vectors, written a block at a time. A header that holds the row count is filled in last."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, BinaryIO

from model_executor.cli.texts import Text

if TYPE_CHECKING:
    import numpy as np

SUFFIXES = (".npy", ".safetensors", ".jsonl")
_HEADER_BYTES = 128  # Both formats let spaces pad a header.


def write_vectors(file: BinaryIO, suffix: str, width: int, blocks: Iterable[tuple[Sequence[Text], np.ndarray]]) -> int:
    """Returns the number of rows."""
    rows = 0
    file.write(_header(suffix, rows, width))
    for texts, vectors in blocks:
        rows += len(texts)
        if suffix == ".jsonl":
            file.writelines(map(_json_line, texts, vectors))
        else:
            file.write(vectors.astype("<f4").tobytes())
    file.seek(0)
    file.write(_header(suffix, rows, width))
    return rows


def _header(suffix: str, rows: int, width: int) -> bytes:
    if suffix == ".npy":
        text = repr({"descr": "<f4", "fortran_order": False, "shape": (rows, width)}).ljust(_HEADER_BYTES - 11) + "\n"
        return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()
    if suffix == ".safetensors":
        tensor = {"dtype": "F32", "shape": [rows, width], "data_offsets": [0, 4 * rows * width]}
        text = json.dumps({"embeddings": tensor}).ljust(_HEADER_BYTES - 8)
        return struct.pack("<Q", len(text)) + text.encode()
    return b""


def _json_line(text: Text, vector: np.ndarray) -> bytes:
    named = {} if text.id is None else {"id": text.id}
    return json.dumps({"line": text.line, **named, "embedding": vector.tolist()}).encode() + b"\n"
