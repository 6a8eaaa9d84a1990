"""How large the KV cache may be."""

from __future__ import annotations

import psutil
import torch

from model_executor.runner.model_runner import ModelRunner
from model_executor.types.batch import PAGE_SIZE, pages_for
from model_executor.types.errors import ConfigError
from model_executor.types.settings import Settings

GRAPH_BYTES = 256 << 20  # set aside for the CUDA graphs, which can be captured only once the cache exists
CPU_SHARE = 0.25  # of the free memory


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return min(torch.cuda.mem_get_info(device)[0], total_bytes(device) - torch.cuda.memory_reserved(device))


def total_bytes(device: torch.device) -> int:
    """A GPU's memory, or the share of it that torch allows this process."""
    return int(torch.cuda.mem_get_info(device)[1] * torch.cuda.get_per_process_memory_fraction(device))


def cache_pages(
    runner: ModelRunner, settings: Settings, working_bytes: int, *, planned: tuple[torch.device, int] | None = None
) -> int:
    """`working_bytes` is what the costliest dummy run needed beyond the weights.

    For a runner on the meta device, `planned` is the device that it would use, and what its weights would take there.
    """
    if not runner.model.config.causal:  # Its pages take no memory, and there are enough that none waits for one.
        return settings.max_num_seqs * pages_for(runner.max_length)
    device, unloaded = planned or (runner.device, 0)
    room = free_bytes(device) - unloaded
    if device.type == "cuda":
        room -= working_bytes + GRAPH_BYTES
        share = room - int(total_bytes(device) * (1 - settings.gpu_memory_utilization))
    else:
        share = int(room * CPU_SHARE)

    if settings.kv_cache_tokens is not None:
        pages = pages_for(settings.kv_cache_tokens)
        if pages * runner.page_bytes > room:
            raise ConfigError(
                f"kv_cache_tokens is {settings.kv_cache_tokens}, but there is memory for only "
                f"{max(room, 0) // runner.page_bytes * PAGE_SIZE} tokens. Lower it."
            )
        return pages
    pages = min(settings.max_num_seqs * pages_for(runner.max_length), share // runner.page_bytes)
    if pages < 1:
        raise ConfigError(
            f"No memory is left for the KV cache: a step needs {working_bytes / 2**30:.1f} GiB beside the weights. "
            "Raise gpu_memory_utilization, or lower max_num_batched_tokens or max_num_seqs."
        )
    return pages
