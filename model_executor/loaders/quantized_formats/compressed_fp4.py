"""compressed-tensors' four-bit floats: NVFP4 and MXFP4."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from model_executor.kernels import fp4
from model_executor.kernels.packed import Packed
from model_executor.loaders.quantized_formats.base import Shape
from model_executor.loaders.quantized_formats.compressed_config import CompressedFormat
from model_executor.loaders.quantized_formats.nvfp4 import Nvfp4Format
from model_executor.weights.schemes import Mxfp4


class _FourBitFloats(CompressedFormat):
    group: int
    usual_dtype = "bfloat16"

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._option("type", "float", required=True)
        self._option("num_bits", 4, required=True)
        self._option("group_size", self.group)
        self._option("symmetric", True)
        self._option("actorder", None, False, "weight", "static")

    def keys(self, weight: str) -> tuple[str, ...]:
        return f"{weight}_packed", f"{weight}_scale"


class CompressedNvfp4(_FourBitFloats, Nvfp4Format):
    group = fp4.NVFP4_BLOCK

    def keys(self, weight: str) -> tuple[str, ...]:
        return *super().keys(weight), f"{weight}_global_scale"

    def factor(self, stored: Tensor) -> Tensor:
        return 1 / stored


class CompressedMxfp4(_FourBitFloats):
    group = fp4.UNIT
    scheme_name = "mxfp4"
    dtypes = ((torch.uint8,), (torch.uint8,))
    scheme = Mxfp4()

    def shapes(self, first: Shape) -> tuple[Shape, list[Shape]]:
        *rows, size = first
        return (*rows, 2 * size), [(*rows, -(-2 * size // self.group))]

    def pack(self, tensors: Sequence[Tensor], device: torch.device) -> Packed:
        values, scales = (part.to(device) for part in tensors)
        return Packed.from_mxfp4(values, scales, 2 * values.shape[-1])
