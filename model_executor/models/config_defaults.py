"""What transformers makes of a config.json. Importing it takes seconds, so its answer is kept for the next start."""

import ast
import copy
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from importlib import metadata
from pathlib import Path
from typing import Any

from model_executor.core.errors import CheckpointError
from model_executor.kernels.tiles import cache_folder


def with_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Where transformers knows the model, its config class supplies absent fields and today's spelling."""
    if "transformers" in sys.modules:  # Then there is little to save, and a plugin may have registered a config class.
        return _ask_transformers(given)
    try:
        file = _answer_file(given)
    except (OSError, RuntimeError, metadata.PackageNotFoundError):  # There is no home, or no version to go by.
        return _ask_transformers(given)
    with suppress(OSError, SyntaxError, ValueError):
        digest, _, text = file.read_bytes().partition(b"\n")
        if digest.decode() == sha256(text).hexdigest():  # or else it is damaged, or another start is writing it
            return ast.literal_eval(text.decode())
    text = ascii(answer := _ask_transformers(given)).encode()
    with suppress(OSError):  # The next start asks again.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(sha256(text).hexdigest().encode() + b"\n" + text)
    return answer


def _answer_file(given: Mapping[str, Any]) -> Path:
    """Named by all that the answer depends on. Whoever moves or empties the kernel cache does so to this one too."""
    question = ascii((given, metadata.version("transformers"))).encode() + Path(__file__).read_bytes()
    folder = os.environ.get("TRITON_CACHE_DIR") or cache_folder()
    return Path(folder, "configs", sha256(question).hexdigest()).expanduser()


def _ask_transformers(given: Mapping[str, Any]) -> dict[str, Any]:
    raw = copy.deepcopy(dict(given))
    if "torch_dtype" in raw:
        raw.setdefault("dtype", raw.pop("torch_dtype"))
    if (cls := _config_class(raw)) is None:
        return raw
    try:
        config = cls(**raw)
        known = config.to_dict()
    except Exception as error:  # Its validators raise several types.
        raise CheckpointError(
            f"config.json is not a valid {raw.get('model_type') or cls.model_type} config: {error}"
        ) from error
    return _with_aliases(config, known)


def _config_class(raw: Mapping[str, Any]) -> Any:
    """That of the model type, or else of the model's class. Defaults decide such things as which layers slide."""
    import transformers

    if raw.get("model_type") in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[raw["model_type"]]
    if "vision_config" in raw and "text_config" not in raw:  # transformers' own configs have two levels.
        return None
    name = str(next(iter(raw.get("architectures") or ()), ""))
    return getattr(getattr(transformers, name, None), "config_class", None)


def _with_aliases(config: Any, known: dict[str, Any]) -> dict[str, Any]:
    """A field also goes by its other names, in the configs of a model's parts too."""
    aliases = {alias: known[name] for alias, name in config.attribute_map.items() if name in known}
    parts = {name: getattr(config, name) for name in config.sub_configs if isinstance(known.get(name), dict)}
    nested = {name: _with_aliases(part, known[name]) for name, part in parts.items() if hasattr(part, "attribute_map")}
    return aliases | known | nested
