"""From settings and a checkpoint to a model on the meta device."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from model_executor.config.settings import Settings
from model_executor.core.errors import CheckpointError, ConfigError
from model_executor.core.phases import Phases
from model_executor.core.registry import MODELS
from model_executor.kernels.backend import HAS_TRITON
from model_executor.layers import Pooler
from model_executor.layers.base import swap_layers
from model_executor.loaders.architectures import why_unknown
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.exported import packed_layouts, restore_layouts
from model_executor.loaders.plugins import import_plugins
from model_executor.loaders.quantized import lay_out_by_config, listed_floats
from model_executor.loaders.quantized_formats import read_format
from model_executor.loaders.quantized_formats.base import Format
from model_executor.loaders.sentence_transformers import read_pooling_config
from model_executor.models import Model, ModelConfig
from model_executor.models.config import text_fields
from model_executor.weights.quantization import quantize_layers
from model_executor.weights.sharding import Shard, require_whole_groups


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = torch.device("cuda" if name == "auto" else name).index, torch.cuda.device_count()
    if not torch.cuda.is_available() or (index or 0) >= count:
        raise ConfigError(f"device is {name}, but torch finds {count} GPUs. Choose another, or set device: cpu.")
    device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
    if not HAS_TRITON or torch.cuda.get_device_capability(device) < (8, 0):
        raise ConfigError("The GPU path needs Triton and a card from Ampere (2020) on. Otherwise set device: cpu.")
    return device


def require_cache_support(settings: Settings, device: torch.device) -> None:
    if settings.fp8_cache and device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < (8, 9):
            raise ConfigError(
                f"An fp8 KV cache needs compute capability 8.9 (Ada or Hopper), but {device} has {major}.{minor}. "
                "Set quantization.kv_cache to none."
            )


class _SkippingInit(TorchFunctionMode):
    """A meta tensor has no values to draw, and yet drawing them imports torch's compiler, which takes seconds."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init" and "tensor" in kwargs and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs)


def build_model(
    settings: Settings,
    checkpoint: Checkpoint,
    shard: Shard | None = None,
    phases: Phases | None = None,
    packed_like: Model | None = None,
) -> Model:
    """The model on the meta device: its shapes and dtypes, without memory. It is whole unless a shard is given.

    `packed_like` is another share of it, whose formats need not be worked out again for each of many experts.
    """
    settings = checkpoint.fill_in(settings)
    import_plugins(settings.plugins)
    cls = _model_class(checkpoint.config, settings.implementation)
    if not issubclass(cls, Model):
        return _build_through_transformers(cls, settings, checkpoint)
    form = read_format(checkpoint.config)
    config = cls.read_config(checkpoint.config)
    if phases is not None:
        phases.end("config")
    _require_possible(settings, config)
    dtype = _dtype(settings, config.raw, form)
    with torch.device("meta"), _SkippingInit():
        model = cls(config)
        _add_heads(model, checkpoint.config["architectures"], settings, checkpoint)
        swap_layers(model, settings.layers)
    model.to(dtype)
    if shard is not None:
        model.split(shard)
    if packed_like is not None:
        restore_layouts(model, packed_layouts(packed_like))
        return model.eval()
    if checkpoint.manifest is not None:
        restore_layouts(model, checkpoint.manifest.packed)
    elif form is None:
        quantize_layers(model.layers, settings.quantization)
    else:
        floats = listed_floats(model, form, checkpoint.tensor_names())
        lay_out_by_config(model, model.layers, form, settings.quantization, floats)
    if shard is not None and (form or checkpoint.manifest):
        require_whole_groups(model.layers)
    return model.eval()


def _build_through_transformers(cls: Any, settings: Settings, checkpoint: Checkpoint) -> Model:
    from model_executor.loaders import through_transformers

    model = through_transformers.build(cls, settings, checkpoint, _dtype(settings, checkpoint.config))
    _require_possible(settings, model.config)
    with torch.device("meta"):
        _add_heads(model, [cls.__name__], settings, checkpoint)
    return model.eval()


def _require_possible(settings: Settings, config: ModelConfig) -> None:
    if settings.fp8_cache and not config.causal:
        raise ConfigError("quantization.kv_cache is set, but this model is an encoder, which has no KV cache.")
    if (settings.max_model_len or 0) > config.max_positions:
        raise ConfigError(
            f"max_model_len is {settings.max_model_len}, but the model has {config.max_positions} positions. Lower it."
        )


def _dtype(settings: Settings, raw: Mapping[str, Any], form: Format | None = None) -> torch.dtype:
    name = settings.dtype
    if name == "auto":
        given = (part.get(key) for part in (raw, text_fields(raw)) for key in ("dtype", "torch_dtype"))
        name = next(filter(None, given), "float32" if form is None else form.usual_dtype)
        if name not in ("bfloat16", "float16", "float32"):
            raise CheckpointError(f"config.json has the dtype {name!r}. Set dtype to bfloat16, float16 or float32.")
    return getattr(torch, name)


def _add_heads(model: Model, architectures: list[Any], settings: Settings, checkpoint: Checkpoint) -> None:
    _choose_tasks(model, architectures, settings.runner)
    if "embed" in model.tasks:
        model.pooling = Pooler(read_pooling_config(checkpoint, model.config))


def _choose_tasks(model: Model, architectures: list[Any], runner: str) -> None:
    tasks = model.tasks
    labels = len(model.config.raw.get("id2label") or ()) or model.config.get("num_labels", 2)
    if any(str(name).endswith("ForTokenClassification") for name in architectures):
        model.build_token_classifier(labels)
        tasks = (*Model.tasks, "token_classify")
    elif any(str(name).endswith("ForSequenceClassification") for name in architectures):
        model.build_classifier(labels)
        tasks = (*Model.tasks, "classify", "score") if labels == 1 else (*Model.tasks, "classify")
    allowed = [task for task in tasks if runner == "auto" or (task == "generate") == (runner == "generate")]
    if not allowed:
        raise ConfigError(f"runner is {runner}, but {architectures[0]} can only do {', '.join(tasks)}. Set it to auto.")
    model.set_tasks(allowed)


def _model_class(config: Mapping[str, Any], implementation: str) -> Any:
    """A registered `Model`, or one of transformers' causal language models or encoders."""
    names = config.get("architectures")
    if not names or not isinstance(names, list):
        raise CheckpointError(
            "config.json has no list of `architectures` and no known `model_type`, so there is no telling which model "
            "it is. Name it with config_overrides: {architectures: [...]}."
        )
    # A decoder's registered name also stands for its bare backbone and its classifier.
    decoders = [re.sub(r"(Model|For(Sequence|Token)Classification)$", "ForCausalLM", str(name)) for name in names]
    for name in (*map(str, names), *decoders):
        if name in MODELS and implementation != "transformers":
            if not issubclass(MODELS[name], Model):
                raise ConfigError(
                    f"{MODELS[name].__name__}, registered as {name!r}, must derive from CausalLM or Model."
                )
            return MODELS[name]
    if config.get("is_encoder_decoder"):
        raise CheckpointError(f"The architecture {names[0]!r} is an encoder-decoder model, which is not implemented.")
    from model_executor.models.auto.architecture import decoder_class  # They import transformers' models.
    from model_executor.models.auto.encoder import encoder_class

    if (cls := decoder_class(config) or encoder_class(config)) is not None:
        if implementation == "native":
            raise ConfigError(f"implementation is native, but {cls.__name__} has no model file. Set it to auto.")
        return cls
    if implementation == "transformers":
        raise ConfigError(
            f"implementation is transformers, but {names[0]!r} is not the installed transformers' causal language "
            f"model of the type {config.get('model_type')!r}. A checkpoint's own code is never run."
        )
    raise CheckpointError(why_unknown(config, MODELS))
