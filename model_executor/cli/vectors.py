"""Files of float32 vectors, written a block at a time. A header that holds the row count is filled in last."""

import json
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np

from model_executor.cli.texts import Text

SUFFIXES = (".npy", ".safetensors", ".jsonl")
_SAFETENSORS_HEADER = 120  # bytes, filled up with spaces


def write_vectors(file: BinaryIO, suffix: str, width: int, blocks: Iterable[tuple[Sequence[Text], np.ndarray]]) -> int:
    """Returns the number of rows."""
    rows = 0
    _write_header(file, suffix, rows, width)
    for texts, vectors in blocks:
        rows += len(texts)
        if suffix == ".jsonl":
            file.writelines(map(_json_line, texts, vectors))
        else:
            file.write(vectors.astype("<f4").tobytes())
    file.seek(0)
    _write_header(file, suffix, rows, width)
    return rows


def _write_header(file: BinaryIO, suffix: str, rows: int, width: int) -> None:
    """Its length does not depend on `rows`."""
    if suffix == ".npy":
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
    elif suffix == ".safetensors":
        tensor = {"dtype": "F32", "shape": [rows, width], "data_offsets": [0, 4 * rows * width]}
        text = json.dumps({"embeddings": tensor}).ljust(_SAFETENSORS_HEADER)
        file.write(len(text).to_bytes(8, "little") + text.encode())


def _json_line(text: Text, vector: np.ndarray) -> bytes:
    named = {} if text.id is None else {"id": text.id}
    return json.dumps({"line": text.line, **named, "embedding": vector.tolist()}).encode() + b"\n"
