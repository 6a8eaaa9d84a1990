"""NVIDIA's Model Optimizer: NVFP4, and FP8 with a scale for each tensor."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from model_executor.core.checkpoint_file import read_json_object
from model_executor.core.errors import CheckpointError
from model_executor.kernels.fp4 import NVFP4_BLOCK
from model_executor.loaders.quantized_formats.base import CALIBRATION, OTHERWISE, Format, names_under
from model_executor.loaders.quantized_formats.fp8 import Fp8Format
from model_executor.loaders.quantized_formats.nvfp4 import Nvfp4Format

NAME = "modelopt"
MODELOPT_CONFIG = "hf_quant_config.json"
_CACHE_OFFSETS = ("k_bias", "v_bias")  # taken from keys and values before they are rounded, and then added again


class ModelOptNvfp4(Nvfp4Format):
    name = NAME

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._option("group_size", NVFP4_BLOCK, None)

    def weight_of(self, key: str) -> str | None:
        module, _, kind = key.rpartition(".")
        return f"{module}.weight" if kind in ("weight_scale", "weight_scale_2") else None

    def keys(self, weight: str) -> tuple[str, ...]:
        return weight, f"{weight}_scale", f"{weight}_scale_2"


_ALGORITHMS: dict[str, type[Format]] = {"NVFP4": ModelOptNvfp4, "W4A16_NVFP4": ModelOptNvfp4, "FP8": Fp8Format}


def modelopt(options: Mapping[str, Any]) -> Format:
    """The options lie at the top, or under `quantization` as in hf_quant_config.json."""
    if isinstance(nested := options.get("quantization"), Mapping):
        options = nested
    algorithm = options.get("quant_algo")
    if (form := _ALGORITHMS.get(str(algorithm).upper())) is None:
        raise CheckpointError(
            f"The checkpoint is quantised with modelopt ({algorithm}), which is not implemented "
            f"(only {', '.join(_ALGORITHMS)}). {OTHERWISE}"
        )
    patterns = (*names_under(options, "ignore"), *names_under(options, "exclude_modules"))
    chosen = form({**options, "modules_to_not_convert": list(patterns)})
    chosen.extras = (*CALIBRATION, *_CACHE_OFFSETS)
    return chosen


def with_modelopt_config(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Earlier releases describe the format only in a file of their own."""
    if config.get("quantization_config") or not (own := read_json_object(folder / MODELOPT_CONFIG)):
        return config
    return config | {"quantization_config": own | {"quant_method": NAME}}
