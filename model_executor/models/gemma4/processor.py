"""Lays out prompts for Gemma 4, which scales every image, up or down, to a budget of tokens."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model_executor.core.errors import CheckpointError, ConfigError, RequestError
from model_executor.core.prompt import ModelInputs, Prompt, Span
from model_executor.media import checks
from model_executor.media.layout import Placeholders, lay_out
from model_executor.media.patches import Media
from model_executor.media.processor import Processor

_BUDGETS = (70, 140, 280, 560, 1120)  # the tokens of an image, as the model was trained
_PIXEL_SETTINGS = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std", "resample")
_SPELLINGS = {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"}
_REFUSED = {
    "videos": "Give some of the frames as images.",
    "pixel_values_videos": "Give some of the frames as images.",
    "video_grid_thw": "Give some of the frames as images.",
    "image_grid_thw": "Give image_position_ids with pixel_values.",
    "pixel_attention_mask": "Give image_position_ids with pixel_values.",
    "token_type_ids": "Its images' tokens are found by their placeholders.",
}


def patch_positions(rows: int, columns: int) -> Tensor:
    """[patches, 2]: (x, y), row by row."""
    return torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)


class Gemma4Processor(Processor):
    """An image's media are its `pixel_values` [patches, patch size] and its `grid`: the rows and columns of patches.

    `max_pixels` chooses the largest budget that has no more pixels.
    """

    def __post_init__(self) -> None:
        vision = self.config["vision_config"]
        self.settings = self.read_settings("image")
        self.side: int = vision["patch_size"]
        self.pool: int = vision["pooling_kernel_size"]
        self.budget = self._budget()
        self.two_way = self.config["text_config"].get("use_bidirectional_attention") == "vision"
        if self.budget * self.pool > vision["position_embedding_size"]:
            raise CheckpointError(
                f"config.json: the tower's position_embedding_size is too small for images of {self.budget} tokens."
            )

    def placeholders(self) -> dict[str, int]:
        return {spelling: self.config[key] for key, spelling in _SPELLINGS.items()}

    def prepare(self, prompt: Prompt, *, add_special_tokens: bool) -> ModelInputs:
        for name, advice in _REFUSED.items():
            given = getattr(prompt, name)
            if given is not None and not (isinstance(given, list | tuple) and not given):
                raise RequestError(f"Gemma 4 takes no {name} here. {advice}")
        images, room = self._from_tensors(prompt), checks.Room(self.max_tokens)
        for source in checks.media_sources(prompt, "images", "pixel_values"):
            images.append(self._from_image(source))
            room.take(len(images[-1]["pixel_values"]) / self.pool**2)
        ids = self._with_markers(prompt, list(self.read_token_ids(prompt, add_special_tokens)), len(images))
        sides = [(image["grid"] // self.pool).tolist() for image in images]
        grids = [(1, rows, columns) for rows, columns in sides]
        inputs = lay_out(prompt, ids, Placeholders("image", "<|image|>", self.config["image_token_id"], images, grids))
        return self._seen_both_ways(inputs) if self.two_way and images else inputs

    def largest_media(self, max_tokens: int) -> Span:
        tokens = min(self.budget, max_tokens)
        pixels = torch.zeros(tokens * self.pool**2, 3 * self.side**2)
        return Span(0, tokens, media={"pixel_values": pixels, "grid": torch.tensor([1, tokens]) * self.pool})

    def longest_whole_span(self) -> int:
        return self.budget if self.two_way else 0

    def _budget(self) -> int:
        if self.max_pixels is None:
            budget = self.settings.get("max_soft_tokens", 280)
            if budget not in _BUDGETS:
                raise CheckpointError(f"The image processor's max_soft_tokens is {budget}, not one of {_BUDGETS}.")
            return budget
        area = (self.side * self.pool) ** 2
        if self.max_pixels < _BUDGETS[0] * area:
            raise ConfigError(f"max_pixels is {self.max_pixels}, but Gemma 4 needs at least {_BUDGETS[0] * area}.")
        return max(budget for budget in _BUDGETS if budget * area <= self.max_pixels)

    def _with_markers(self, prompt: Prompt, ids: list[int], images: int) -> list[int]:
        """The template writes an image's placeholder without the markers around it."""
        start, patch, end = (self.config[f"{name}_token_id"] for name in ("boi", "image", "eoi"))
        places = checks.find_placeholders(prompt, np.asarray(ids), patch).tolist() if images else []
        for place in reversed(places) if len(places) == images else ():
            if ids[max(place - 1, 0) : place + 2] != [start, patch, end]:
                checks.check_embed_ranges(prompt, place)
                ids[place : place + 1] = start, patch, end
        return ids

    @staticmethod
    def _seen_both_ways(inputs: ModelInputs) -> ModelInputs:
        types = np.zeros(len(inputs.token_ids), dtype=np.int32)
        for span in inputs.spans:
            if span.start and types[span.start - 1]:
                raise RequestError(f"Two images touch at position {span.start}. Put each between its markers.")
            types[span.start : span.end] = 1
        return replace(inputs, spans=[replace(span, whole=True) for span in inputs.spans], token_types=types)

    @cached_property
    def _image_processor(self) -> Any:
        # Slow to import. By its full path, since transformers 5.17 asks for torchvision when it is taken from the top.
        from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

        settings = {key: self.settings[key] for key in _PIXEL_SETTINGS if key in self.settings}
        settings |= {"patch_size": self.side, "pooling_kernel_size": self.pool, "max_soft_tokens": self.budget}
        return Gemma4ImageProcessorPil(**settings)

    def _from_image(self, source: object) -> Media:
        image = self.read_image(source)
        # Left to guess the format, it takes a side of 1 or 3 for the channels.
        made = self._image_processor([image], input_data_format="channels_last", return_tensors="pt")
        media = self._unpadded(made["pixel_values"][0], made["image_position_ids"][0])
        height, width = (media["grid"] * self.side).tolist()
        if image.size != (width, height) and not self.settings.get("do_resize", True):
            raise checks.resize_error("image", image.size, f"{width}x{height}")
        return media

    def _from_tensors(self, prompt: Prompt) -> list[Media]:
        if prompt.pixel_values is None and prompt.image_position_ids is None:
            return []
        if prompt.pixel_values is None or prompt.image_position_ids is None:
            raise RequestError("pixel_values and image_position_ids must be given together.")
        pixels = checks.pixel_tensor(prompt.pixel_values, "pixel_values")
        positions = checks.host_tensor(prompt.image_position_ids, "image_position_ids")
        if pixels.shape[2:] != (3 * self.side**2,):
            raise RequestError(f"pixel_values must be [images, patches, {3 * self.side**2}], not {list(pixels.shape)}.")
        if positions.shape != (*pixels.shape[:2], 2) or positions.is_floating_point() or positions.is_complex():
            raise RequestError(
                f"image_position_ids must be integers {[*pixels.shape[:2], 2]}, "
                f"not {positions.dtype} {list(positions.shape)}."
            )
        return [self._unpadded(*image) for image in zip(pixels, positions.long(), strict=True)]

    def _unpadded(self, pixels: Tensor, positions: Tensor) -> Media:
        count = int((positions != -1).any(1).sum())
        if count > self.budget * self.pool**2:
            raise RequestError(
                f"pixel_values holds an image of {count} patches, past the limit of {self.budget * self.pool**2} (see "
                "max_pixels). Ready tensors are not scaled down; give the image itself."
            )
        columns, rows = (positions[count - 1] + 1).tolist() if count else (0, 0)
        is_grid = rows > 0 and rows * columns == count and math.gcd(rows, columns) % self.pool == 0
        if not is_grid or not positions[:count].equal(patch_positions(rows, columns)):
            raise RequestError(
                f"image_position_ids must give each image's (x, y) row by row, over sides that {self.pool} divides, "
                "and then -1 for its padding."
            )
        return {"pixel_values": pixels[:count], "grid": torch.tensor([rows, columns])}
