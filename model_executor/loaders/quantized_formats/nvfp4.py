"""NVFP4's tensors, which ModelOpt and compressed-tensors lay out alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

from model_executor.core.errors import CheckpointError
from model_executor.kernels.fp4 import NVFP4_BLOCK
from model_executor.kernels.packed import Packed
from model_executor.loaders.quantized_formats.base import Format, Shape
from model_executor.weights.schemes import Nvfp4

_NAN = 0x7F  # in E4M3; the bytes above it are negative


class Nvfp4Format(Format):
    """E2M1 values, two to a byte with the first in its low half; a scale for each 16 inputs; and one for them all."""

    scheme_name = "nvfp4"
    dtypes = ((torch.uint8,), (torch.float8_e4m3fn,), (torch.float32,))
    scheme = Nvfp4()
    usual_dtype = "bfloat16"

    def factor(self, stored: Tensor) -> Tensor:
        """What the whole tensor is multiplied by."""
        return stored

    def shapes(self, first: Shape) -> tuple[Shape, list[Shape]]:
        *rows, size = first
        return (*rows, 2 * size), [(*rows, -(-2 * size // NVFP4_BLOCK)), ()]

    def pack(self, tensors: Sequence[Tensor], device: torch.device) -> Packed:
        values, scales, factor = (part.to(device) for part in tensors)
        if (tensors[1].view(torch.uint8) >= _NAN).any():
            raise CheckpointError("The checkpoint has an NVFP4 weight_scale that is negative or not a number.")
        return Packed.from_nvfp4(values, scales, self.factor(factor).reshape(()), 2 * values.shape[-1])
