"""Which model a config.json means, where a trainer has written its wrapper's name in `architectures`, or none."""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

logger = logging.getLogger(__name__)

_RENAMED_BY_FSDP = re.compile(r"^FSDP(?=[A-Z])")
_WRAPPERS = (
    *("OptimizedModule", "DataParallel", "DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine"),
    *("PeftModel", "PeftModelForCausalLM", "AutoModelForCausalLMWithValueHead"),
)


def with_architectures(config: dict[str, Any]) -> dict[str, Any]:
    """`config` with the model's own name in `architectures`, where there is no doubt of it."""
    given = config.get("architectures") or []
    if isinstance(given, str):
        return with_architectures(config | {"architectures": [given]})
    if not isinstance(given, list):
        return config
    names = [_RENAMED_BY_FSDP.sub("", str(name)) for name in given if name not in _WRAPPERS]
    names = names or _named_by_type(config)
    if names:
        _warn_of_another_type(names[0], config)
    if not names or names == given:
        return config
    logger.warning("config.json names %s, so the model is read as %s.", given[0] if given else "no class", names[0])
    return config | {"architectures": names}


def why_unknown(config: Mapping[str, Any], known: Iterable[str]) -> str:
    """For a config.json whose class neither a model file nor transformers' modules run."""
    import transformers

    name, usual = config["architectures"][0], _named_by_type(config)
    in_transformers = str(name) in dir(transformers)
    if in_transformers and not config.get("model_type"):
        return f"config.json has no model_type, which {name} needs. Give it with config_overrides."
    if in_transformers and usual:
        return (
            f"{name} has no model file. Through transformers' modules, only causal language models with their head and "
            "the encoders in the manual run. A plugin can register it."
        )
    # Nobody typed this name, so the nearest one is another model, and no correction.
    causes = [f"The architecture {name!r} is unknown."]
    if config.get("auto_map"):
        causes.append("The checkpoint's own code (auto_map) is never run.")
    if usual:
        causes.append(f"If it is a plain {usual[0]}, say so with config_overrides: {{architectures: [{usual[0]}]}}.")
    return " ".join([*causes, f"A plugin can register it. Known are: {', '.join(sorted(known))}."])


def _warn_of_another_type(name: str, config: Mapping[str, Any]) -> None:
    """We go by `architectures`, and transformers by `model_type`."""
    family = name.removesuffix("ForCausalLM").replace("_", "").lower()
    kind = re.sub(r"[-_]", "", str(config.get("model_type") or ""))
    if not name.endswith("ForCausalLM") or family.startswith(kind) or kind.startswith(family):
        return
    from transformers.models.auto import modeling_auto as auto  # takes seconds

    classes = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if name in classes.values() and (other := classes.get(str(config["model_type"]), name)) != name:
        logger.warning("config.json names %s, but by its model_type, transformers would run it as %s.", name, other)


def _named_by_type(config: Mapping[str, Any]) -> list[str]:
    """A decoder with its head, or a bare encoder. The tensors of any other head are then an error that names them."""
    kind = config.get("model_type")
    if not isinstance(kind, str):
        return []
    from transformers.models.auto import modeling_auto as auto  # takes seconds

    tables = (auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    is_encoder = kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_decoder")
    names = (table.get(kind) for table in (*(() if is_encoder else tables), auto.MODEL_MAPPING_NAMES))
    return [name for name in names if isinstance(name, str)][:1]
