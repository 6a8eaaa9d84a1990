"""Finds a checkpoint's preprocessing settings, wherever its version of transformers put them."""

from pathlib import Path
from typing import Any

from model_executor.core.checkpoint_file import read_json_object
from model_executor.core.errors import CheckpointError
from model_executor.core.values import BadValue, Check, boolean, brief, number, whole

_OWN_FILES = {"image": "preprocessor_config.json", "video": "video_preprocessor_config.json"}


def _each_channel(check: Check) -> Check:
    return lambda value: [*map(check, value)] if isinstance(value, list) and len(value) == 3 else [check(value)] * 3


def _sizes(value: Any) -> dict[str, int]:
    """Older files give a bare number, which says nothing of the edges."""
    return {key: whole(1)(size) for key, size in value.items() if size is not None} if isinstance(value, dict) else {}


def _filter(value: Any) -> int:
    if value not in range(6):
        raise BadValue("the number of one of Pillow's filters, 0 to 5.")
    return int(value)


_CHECKS: dict[str, Check] = {
    "image_mean": _each_channel(number(-1e6)),
    "image_std": _each_channel(number(0, above=True)),
    "resample": _filter,
    "font": str,
    **dict.fromkeys(("size", "max_image_size"), _sizes),
    **dict.fromkeys(("rescale_factor", "fps"), number(0, above=True)),
    **dict.fromkeys(("min_pixels", "min_frames"), whole(0)),
    **dict.fromkeys(("max_pixels", "max_frames", "num_frames", "max_video_tokens", "max_soft_tokens"), whole(1)),
    **dict.fromkeys(("do_rescale", "do_normalize", "do_image_splitting", "draw_on_frames"), boolean),
    **dict.fromkeys(("do_resize", "do_sample_frames", "cap_pixels_per_frame"), bool),
}


def read_settings(folder: Path, kind: str) -> dict[str, Any]:
    """The settings for "image" or "video" without those that are null; empty if the folder has none."""
    nested = read_json_object(folder / "processor_config.json").get(f"{kind}_processor")
    settings = nested if nested and isinstance(nested, dict) else read_json_object(folder / _OWN_FILES[kind])
    return {key: value for key, value in settings.items() if value is not None}


def read_chat_template(folder: Path) -> Any:
    """The template that only a processor has, in transformers' order of precedence. None if there is none."""
    files = ("processor_config.json", "chat_template.json")
    return next(filter(None, (read_json_object(folder / name).get("chat_template") for name in files)), None)


def checked_settings(folder: Path, kind: str) -> dict[str, Any]:
    """Those of them that the built-in processors use. A bad one fails here, and not with the first picture."""
    settings = {key: value for key, value in read_settings(folder, kind).items() if key in _CHECKS}
    for key, value in settings.items():
        try:
            settings[key] = _CHECKS[key](value)
        except BadValue as wanted:
            problem = f"{key} is {brief(value)}, but must be {wanted}"
            raise CheckpointError(f"The {kind} processor's settings in {folder}: {problem}") from None
    return settings
