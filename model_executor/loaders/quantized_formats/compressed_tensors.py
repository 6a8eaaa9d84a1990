"""compressed-tensors, as LLM Compressor writes it: int4, int8 and FP8 weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from model_executor.core.errors import CheckpointError
from model_executor.kernels.packed import Packed
from model_executor.loaders.quantized_formats.base import FLOATS, Shape, require_groups_in_order
from model_executor.loaders.quantized_formats.compressed_config import CompressedFormat
from model_executor.loaders.quantized_formats.fp8 import SQUARE_BLOCKS, Blocks
from model_executor.loaders.quantized_formats.integers import Integers
from model_executor.weights.schemes import Fp8

_IN_WORDS = "pack-quantized"
_IN_BYTES = ("int-quantized", "float-quantized", "naive-quantized")
_LONGER_THAN_ANY_ROW = 2**30


class CompressedTensors(CompressedFormat):
    """Stored [outputs, inputs], a value to a byte, or in int32 words. Zeros lie in words too, along the outputs."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._in_words = self._option("format", _IN_WORDS, *_IN_BYTES, required=True) == _IN_WORDS
        self._is_float = self._option("type", "int", *(() if self._in_words else ("float",))) == "float"
        bits = self._option("num_bits", 8, *((4,) if self._in_words else ()))
        self._has_zeros = not self._option("symmetric", True, *((False,) if bits == 4 else ()))
        self.blocks = self._blocks()
        self.integers = Integers(bits, self.blocks.inputs)
        self.scheme_name = "fp8" if self._is_float else f"int{bits}"
        # With a scale for each row, the GPU would round the activations too. Only some checkpoints ask for that.
        rounds_inputs = all(group.get("input_activations") for group in self.groups)
        if self._is_float and self.blocks.inputs is None and not rounds_inputs:
            self.integers = Integers(bits, _LONGER_THAN_ANY_ROW)
        self.scheme = Fp8(self.integers.byte_group) if self._is_float else self.integers.scheme
        values = torch.int32 if self._in_words else torch.float8_e4m3fn if self._is_float else torch.int8
        self.dtypes = ((values,), FLOATS, *([(torch.int32,)] if self._has_zeros else ()))
        self.extras += ("weight_g_idx", *(() if self._has_zeros else ("weight_zero_point",)))

    def _blocks(self) -> Blocks:
        others = ("block",) if self._is_float else ()
        match self._option("strategy", "channel", "group", *(() if self._has_zeros else ("tensor",)), *others):
            case "tensor":
                return Blocks(None, None)
            case "group":
                self._option("actorder", None, False, "weight", "static")
                return Blocks(1, self._group())
            case "block":
                return Blocks(*self._option("block_structure", *SQUARE_BLOCKS, required=True))
        return Blocks(1, None)

    def check_extra(self, key: str, tensor: Tensor) -> None:
        if key.endswith("weight_g_idx") and (tensor != -1).any():  # -1 stands for no order of its own
            require_groups_in_order(key, tensor, self.blocks.inputs)
        if key.endswith("weight_zero_point") and tensor.float().any():
            raise CheckpointError(f"config.json calls the weights symmetric, but {key} is not zero.")

    def keys(self, weight: str) -> tuple[str, ...]:
        zeros = (f"{weight}_zero_point",) if self._has_zeros else ()
        return f"{weight}_packed" if self._in_words else weight, f"{weight}_scale", *zeros

    def shapes(self, first: Shape) -> tuple[Shape, list[Shape]]:
        per_word = self.integers.per_word if self._in_words else 1
        weight = (*first[:-1], first[-1] * per_word)
        scales = self.blocks.shape_of_scales(weight)
        zeros = [(*scales[:-2], -(-scales[-2] // per_word), scales[-1])] if self._has_zeros else []
        return weight, [scales, *zeros]

    def pack(self, tensors: Sequence[Tensor], device: torch.device) -> Packed:
        integers = self.integers
        if not self._in_words:
            return integers.packed_bytes(tensors[0], self.blocks.by_row(tensors[1], tensors[0].shape))
        words, scales, *zero_words = (part.to(device) for part in tensors)
        values = integers.unpack(words)
        zeros = integers.unpack(zero_words[0].mT).mT[..., : values.shape[-2], :] if zero_words else None
        return integers.packed(values, self.blocks.by_row(scales, values.shape), zeros)
