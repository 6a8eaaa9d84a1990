"""The published ways to store quantised weights, a file for each."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from model_executor.core.errors import CheckpointError
from model_executor.loaders.quantized_formats.awq import Awq
from model_executor.loaders.quantized_formats.base import OTHERWISE, Format
from model_executor.loaders.quantized_formats.compressed_config import layout_of
from model_executor.loaders.quantized_formats.compressed_fp4 import CompressedMxfp4, CompressedNvfp4
from model_executor.loaders.quantized_formats.compressed_tensors import CompressedTensors
from model_executor.loaders.quantized_formats.fp8 import Fp8Format
from model_executor.loaders.quantized_formats.gptq import Gptq
from model_executor.loaders.quantized_formats.modelopt import MODELOPT_CONFIG, ModelOptNvfp4, modelopt
from model_executor.loaders.quantized_formats.mxfp4 import Mxfp4Format

_FOUR_BIT_FLOATS = {"nvfp4-pack-quantized": CompressedNvfp4, "mxfp4-pack-quantized": CompressedMxfp4}


def _compressed_tensors(options: Mapping[str, Any]) -> Format:
    return _FOUR_BIT_FLOATS.get(str(layout_of(options)["format"]), CompressedTensors)(options)


_FORMATS: dict[str, Callable[[Mapping[str, Any]], Format]] = {
    Awq.name: Awq,
    CompressedTensors.name: _compressed_tensors,
    Fp8Format.name: Fp8Format,
    Gptq.name: Gptq,
    ModelOptNvfp4.name: modelopt,
    Mxfp4Format.name: Mxfp4Format,
}


def quantization_options(config: Mapping[str, Any]) -> Any:
    """Wherever config.json has them. compressed-tensors' first releases had a key of their own."""
    text = config.get("text_config")
    of_text = text.get("quantization_config") if isinstance(text, Mapping) else None
    return config.get("quantization_config") or of_text or config.get("compression_config")


def read_format(config: Mapping[str, Any]) -> Format | None:
    """None for a checkpoint that is not quantised."""
    options = quantization_options(config)
    if not options:
        return None
    method = options.get("quant_method") if isinstance(options, Mapping) else options
    if isinstance(options, Mapping):
        if baidu := [f"{key} {options[key]}" for key in ("dense_quant_type", "moe_quant_type") if key in options]:
            method = f"Baidu's FastDeploy format ({', '.join(baidu)})"
        elif str(method).lower() in _FORMATS:
            return _FORMATS[str(method).lower()](options)
        elif method is None and "quant_algo" in options:
            return modelopt(options)
    raise CheckpointError(
        f"The checkpoint is quantised with {method or options}, which is not implemented. "
        f"These are: {', '.join(_FORMATS)}. {OTHERWISE}"
    )


def refuse_undeclared(names: Iterable[str]) -> None:
    """For a config.json that calls nothing quantised. Some makers write their settings to a file of their own."""
    for name in names:
        if name.endswith(".weight_scale_2"):
            raise CheckpointError(
                f"{name} is part of a ModelOpt NVFP4 weight, but config.json has no quantization_config, and there "
                f"is no {MODELOPT_CONFIG}. Copy that file from the checkpoint's source."
            )
        if name.endswith(".qweight"):
            raise CheckpointError(
                f"{name} is part of a GPTQ or AWQ weight, but config.json has no quantization_config. "
                "Copy the settings there, from quantize_config.json for GPTQ, and name the quant_method."
            )
