"""MXFP4 experts, as gpt-oss is published."""

from collections.abc import Sequence

import torch
from torch import Tensor

from model_executor.core.errors import CheckpointError
from model_executor.kernels.fp4 import UNIT
from model_executor.kernels.packed import Packed
from model_executor.loaders.quantized_formats.base import Format, Shape
from model_executor.weights.schemes import Mxfp4


class Mxfp4Format(Format):
    """`NAME_blocks` [experts, outputs, groups, 16] and `NAME_scales` [experts, outputs, groups].

    The weight keeps the first name, since plain `NAME` is the other way round: [experts, inputs, outputs].
    """

    name = scheme_name = "mxfp4"
    dtypes = ((torch.uint8,), (torch.uint8,))
    scheme = Mxfp4()
    usual_dtype = "bfloat16"

    def leaves_out(self, slot: str) -> bool:
        return ".experts." not in slot or super().leaves_out(slot)

    def weight_of(self, key: str) -> str | None:
        name, _, kind = key.rpartition("_")
        return f"{name}_blocks" if kind in ("blocks", "scales") else None

    def keys(self, weight: str) -> tuple[str, ...]:
        name = weight.removesuffix("_blocks")
        return f"{name}_blocks", f"{name}_scales"

    def shapes(self, first: Shape) -> tuple[Shape, list[Shape]]:
        *rows, groups, size = first
        if size != UNIT // 2:
            raise CheckpointError(f"An MXFP4 weight has shape {list(first)}, but a block is {UNIT // 2} bytes.")
        return (*rows, groups * UNIT), [(*rows, groups)]

    def pack(self, tensors: Sequence[Tensor], device: torch.device) -> Packed:
        blocks, scales = (part.to(device) for part in tensors)
        return Packed.from_mxfp4(blocks.flatten(-2), scales, scales.shape[-1] * UNIT)
