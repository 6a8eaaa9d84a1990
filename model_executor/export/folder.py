"""Loads a model as a runner would, and writes it out."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from model_executor.config.plugin_names import module_name
from model_executor.config.settings import Settings
from model_executor.core.errors import ConfigError
from model_executor.export.destination import files_in, folder_written_whole
from model_executor.export.small_files import write_small_files
from model_executor.export.static import require_decoder, write_program
from model_executor.layers.dense import TiedHead
from model_executor.loaders.build import build_model, choose_device
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.exported import packed_layouts
from model_executor.loaders.fill import fill_model
from model_executor.loaders.manifest import Manifest, write_manifest
from model_executor.models import CausalLM, Model

SHARD_BYTES = 2 * 2**30  # From a GPU, the host holds one shard at a time.


def export(settings: Settings, name: str | os.PathLike[str], *, static: bool = False, overwrite: bool = False) -> None:
    if settings.tensor_parallel > 1:
        raise ConfigError("An export is written whole. Set tensor_parallel to 1, and split it when you run it.")
    with folder_written_whole(name, overwrite) as folder:
        device = choose_device(settings.device)
        checkpoint = Checkpoint.of(settings)
        checkpoint.refuse_adapters(settings, "export")
        settings = checkpoint.fill_in(settings)
        model = build_model(settings, checkpoint)
        if model.sealed:
            raise ConfigError(f"{model.sealed}, and only a model file can export.")
        if static:
            require_decoder(model)
        write_small_files(model, settings, checkpoint, folder)
        fill_model(model, settings, checkpoint, device, None)
        _write_weights(model, folder)
        if static:
            require_decoder(model)  # again, since loading may have found no head
            write_program(model, folder, settings)
        write_manifest(folder, _manifest(model, settings, folder))


def _write_weights(model: Model, folder: Path) -> None:
    """Not as model.safetensors, which other programs would open, and fill with random weights where names differ."""
    shards: list[dict[str, Tensor]] = []
    room = 0
    for name, tensor in model.state_dict().items():
        if not shards or tensor.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        room -= tensor.nbytes
    for number, shard in enumerate(tqdm(shards, "Writing weights", leave=False, delay=2, disable=None), 1):
        path = folder / f"weights-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: tensor.cpu().contiguous() for name, tensor in shard.items()}, path)
        shutil.copymode(folder / "config.json", path)  # safetensors makes a file that only its owner can read.


def _manifest(model: Model, settings: Settings, folder: Path) -> Manifest:
    generates = "generate" in model.tasks
    settled = replace(
        settings,
        dtype=str(model.embed_tokens.weight.dtype).removeprefix("torch."),
        runner=settings.runner if generates else "pooling",
        plugins=tuple(map(module_name, settings.plugins)),
    )
    tied = isinstance(model, CausalLM) and isinstance(model.lm_head, TiedHead | None) and model.config.tied_head
    return Manifest(settled, tied, packed_layouts(model), tuple(files_in(folder)))
