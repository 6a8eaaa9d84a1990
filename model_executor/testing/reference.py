"""The same model in transformers, for a check or a benchmark: its config, its weights and its inputs.

Nothing that a checkpoint names is run: no code of its own, and no kernel from the hub.
"""

import copy
import inspect
import math
import shutil
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.auto.image_processing_auto import AutoImageProcessor  # This path needs no torchvision.

from model_executor.core.errors import CheckpointError
from model_executor.media.settings import read_settings
from model_executor.models.claims import per_layer_fields

_WINDOW = 16  # shorter than the prompt, or the window would go unchecked
_LEAST_WIDTH = 64
_TEXT_AND_IMAGE_FILES = ("*token*", "vocab.*", "merges.txt", "*.model", "*processor_config.json")


def transformers_config(raw: Mapping[str, Any], layers: int | None = None) -> Any:
    """`raw` is `ModelConfig.raw`. Given `layers`, the decoder and any vision tower are cut to so many."""
    if raw.get("model_type") not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"transformers {transformers.__version__} has no model type {raw.get('model_type')!r} to compare with. "
            "Upgrade it, or pass check_model your own `reference`."
        )
    raw = _without_kernels(raw)
    if layers is not None:
        text, vision = raw.get("text_config") or raw, raw.get("vision_config") or {}
        layers = min(layers, text["num_hidden_layers"])
        _keep_layers(text, layers)
        vision.update({key: min(vision[key], layers) for key in ("depth", "num_hidden_layers") if key in vision})
        if taps := vision.get("deepstack_visual_indexes"):
            vision["deepstack_visual_indexes"] = list(range(min(len(taps), vision["depth"])))
    if raw.get("attn_logit_softcapping"):  # Its default attention, in some releases, leaves the cap out.
        raw["attn_implementation"] = "eager"
    return transformers.CONFIG_MAPPING[raw["model_type"]](**raw)


def _keep_layers(text: dict[str, Any], count: int) -> None:
    """The first layers, but one of each type among them: a model's first full attention may be its sixth layer."""
    kinds = text.get("layer_types") or []
    firsts = {kinds.index(kind) for kind in kinds}
    kept = sorted(sorted(range(text["num_hidden_layers"]), key=lambda index: index not in firsts)[:count])
    text["num_hidden_layers"] = count
    for key in ("layer_types", "mlp_layer_types"):
        if text.get(key):
            text[key] = [text[key][index] for index in kept]
    if own_fields := per_layer_fields(text):
        text["per_layer_config"] = {new: own_fields[old] for new, old in enumerate(kept) if old in own_fields}


def generating_class(config: Any) -> Any:
    has_vision = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


def load_reference(folder: Path, raw: Mapping[str, Any], device: torch.device) -> Any:
    config = transformers_config(raw)
    try:
        options = {"dtype": torch.float32, "experts_implementation": "eager", "output_loading_info": True}
        model, loading = _model_class(config).from_pretrained(folder, config=config, trust_remote_code=False, **options)
        # BERT's pooler comes after all that is compared, and embedders leave it out.
        if missing := sorted(key for key in loading["missing_keys"] if "pooler." not in key):
            raise ValueError(f"it finds no {missing[0]}")
    except Exception as error:  # Its loader raises many types.
        raise CheckpointError(
            f"transformers cannot load {folder}, so there is nothing to compare with: {error}. "
            "`weights: random` checks the architecture without this checkpoint's tensors."
        ) from error
    return model.to(device).eval()


@torch.no_grad()
def save_random_checkpoint(source: Path, raw: Mapping[str, Any], layers: int, target: Path) -> None:
    """The architecture with fewer layers and narrower MLPs, as transformers saves it.

    No bias is 0 and no norm is 1, where a misplaced one would pass, and every branch is as large as its input.
    """
    config = transformers_config(_narrowed(raw), layers)
    cls = _model_class(config)
    build = cls._from_config if issubclass(cls, PreTrainedModel) else partial(cls.from_config, trust_remote_code=False)
    model = build(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        if not weight.is_floating_point():
            continue
        if name.endswith("bias"):  # A large correction bias would choose the experts by itself.
            weight.normal_(0, 0.02 if "correction" in name else 0.2, generator=generator)
        elif weight.dim() == 1:
            weight.normal_(1, 0.2, generator=generator)
        else:
            inputs = weight[0].numel() if weight.dim() > 3 else weight.shape[-1]
            weight.normal_(0, inputs**-0.5, generator=generator)
    model.save_pretrained(target)
    model.config.architectures = raw["architectures"]  # Saving wrote the name of transformers' class.
    model.config.save_pretrained(target)
    for pattern in _TEXT_AND_IMAGE_FILES:
        for file in filter(Path.is_file, source.glob(pattern)):
            shutil.copyfile(file, target / file.name)


def reference_pixels(folder: Path, raw: Mapping[str, Any], image: Image) -> dict[str, Tensor]:
    """What transformers' image processor makes of a picture, in its Pillow variant."""
    kind = raw["model_type"]
    try:
        module = import_module(f"transformers.models.{kind}.image_processing_pil_{kind}")
    except ModuleNotFoundError:
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    else:  # Baidu's files name a class that transformers lacks, and give a `size` that it cannot use.
        cls = next(getattr(module, name) for name in module.__all__ if name.endswith("ImageProcessorPil"))
        settings = read_settings(folder, "image")
        if getattr(cls, "size", None) and set(settings.get("size", ())) != set(cls.size):
            settings.pop("size", None)
        processor = cls(**settings)
    return dict(processor([image], input_data_format="channels_last", return_tensors="pt"))


def reference_inputs(reference: Any, token_ids: list[Any], pixels: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Prompts of one length. The token types are made as transformers' processors make them, not taken from ours."""
    inputs = {"input_ids": torch.tensor(token_ids), **pixels}
    if pixels:
        ids, (before, patch, after) = inputs["input_ids"], image_tokens(reference.config.to_dict())
        patches, markers = ids == patch, torch.isin(ids, torch.tensor([*before, *after], dtype=torch.int64))
        markers &= patches.roll(1, 1) | patches.roll(-1, 1)  # A generated token is text, even if it has a marker's id.
        inputs |= {"mm_token_type_ids": patches.int(), "moe_mm_token_type_ids": (patches | markers).int()}
    taken = inspect.signature(reference.forward).parameters
    return {name: value.to(reference.device) for name, value in inputs.items() if name in taken}


def image_tokens(raw: Mapping[str, Any]) -> tuple[list[int], int, list[int]]:
    """The marker before an image, if any, its placeholder, and the marker after it."""
    before, after = (
        [raw[f"{name}_token_id"] for name in names if f"{name}_token_id" in raw][:1]
        for names in (("image_start", "vision_start", "boi"), ("image_end", "vision_end", "eoi"))
    )
    if (patch := raw.get("image_token_id", raw.get("image_token_index"))) is None:
        raise CheckpointError("config.json has no image_token_id, so the check cannot place an image in its prompt.")
    return before, patch, after


def _without_kernels(fields: Mapping[str, Any]) -> dict[str, Any]:
    """transformers would download and import a kernel that these fields name."""
    return {
        key: _without_kernels(value) if isinstance(value, Mapping) else copy.deepcopy(value)
        for key, value in fields.items()
        if not str(key).lstrip("_").startswith(("attn_implementation", "experts_implementation"))
    }


def _model_class(config: Any) -> Any:
    named = getattr(transformers, str(config.architectures[0]), None)
    return named if isinstance(named, type) and issubclass(named, PreTrainedModel) else generating_class(config)


def _narrowed(raw: Mapping[str, Any]) -> dict[str, Any]:
    """All MLPs shrink by one factor, since a shared expert's width must stay a multiple of a routed one's."""
    raw = copy.deepcopy(dict(raw))
    text = raw.get("text_config") or raw
    for part in (raw, text):
        part.pop("quantization_config", None)  # The random weights are plain.
        part.pop("compression_config", None)
    sizes = {key: torch.tensor(value) for key, value in text.items() if key.endswith("intermediate_size") and value}
    common = math.gcd(*(width for size in sizes.values() for width in size.flatten().tolist()))
    factor = common // _LEAST_WIDTH if common and common % _LEAST_WIDTH == 0 else 1
    text.update({key: (size // factor).tolist() for key, size in sizes.items()})
    if text.get("sliding_window"):
        text["sliding_window"] = min(text["sliding_window"], _WINDOW)
    return raw
