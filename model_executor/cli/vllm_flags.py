"""The flags of `vllm serve` that people type from habit. Each works, is not needed, or says what to use."""

import argparse
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from model_executor.cli.log import LEVELS


@dataclass(frozen=True)
class Same:
    """It gives our `setting`: its value as it is, what `values` makes of that, or as a switch the `constant`."""

    setting: str
    values: Mapping[str, str] | None = None
    constant: bool | None = None


@dataclass(frozen=True)
class Needless:
    """It is accepted, with a note."""

    reason: str
    takes_value: bool = False


@dataclass(frozen=True)
class Refused:
    """Unless its value is one of those that are `idle`: they ask for what is done anyway."""

    advice: str
    idle: tuple[str, ...] = ()


Meaning = Same | Needless | Refused

_BY_TEMPLATE = "the chat template tells how the model writes tool calls and reasoning"

FLAGS: dict[str, Meaning] = {
    "--tensor-parallel-size -tp": Same("tensor_parallel"),
    "--enable-expert-parallel -ep": Same("expert_parallel", constant=True),
    "--enable-prefix-caching": Same("prefix_caching", constant=True),
    "--no-enable-prefix-caching": Same("prefix_caching", constant=False),
    "--kv-cache-dtype": Same("quantization.kv_cache", {"auto": "none", "fp8": "fp8", "fp8_e4m3": "fp8"}),
    "-q": Same("quantization"),
    "--hf-overrides": Same("config_overrides"),
    "--load-format": Same("weights", {"auto": "checkpoint", "safetensors": "checkpoint", "dummy": "random"}),
    "--model-impl": Same("implementation", {"auto": "auto", "vllm": "native", "transformers": "transformers"}),
    "--uvicorn-log-level": Same("log_level", {name: name for name in LEVELS}),
    "--enable-auto-tool-choice": Needless("tools are always on"),
    "--tool-call-parser --reasoning-parser": Needless(_BY_TEMPLATE, takes_value=True),
    "--enable-chunked-prefill": Needless("long prompts always go in chunks"),
    "--async-scheduling": Needless("the host always runs a step ahead"),
    "--enable-lora": Needless("--adapters turns adapters on"),
    "--max-loras --max-cpu-loras --max-lora-rank": Needless("any adapters of any rank share a batch", takes_value=True),
    "--guided-decoding-backend": Needless("llguidance holds every answer to its schema", takes_value=True),
    "--enable-prompt-tokens-details": Needless("usage always counts cached tokens"),
    "--enable-request-id-headers": Needless("every answer has an X-Request-Id"),
    "--enable-tokenizer-info-endpoint": Needless("/tokenizer_info is always served"),
    "--disable-log-requests --no-enable-log-requests": Needless("a caller's text is never logged"),
    "--disable-log-stats": Needless("statistics are only in /metrics"),
    "--disable-custom-all-reduce": Needless("ranks always use NCCL"),
    "--mm-encoder-tp-mode": Needless("only rank 0 runs the vision tower", takes_value=True),
    "--mm-processor-cache-gb --mm-processor-cache-type": Needless(
        "preprocessed images are not kept between calls", takes_value=True
    ),
    "--trust-remote-code": Needless("a checkpoint's code is never run, and a model that needs it is refused"),
    "--swap-space": Needless("a request that gives way is computed again, not swapped", takes_value=True),
    "--seed": Refused("Leave it out, or give a seed in each call whose answer must repeat."),
    "--generation-config --override-generation-config": Refused(
        "Give the defaults as --sampling '{temperature: 1}'.", idle=("auto",)
    ),
    "--task --convert": Refused(
        "The checkpoint tells its tasks. --runner pooling leaves out generation.", idle=("auto",)
    ),
    "--pooler-config --override-pooler-config": Refused(
        "The checkpoint's sentence-transformers files say how to pool."
    ),
    "--default-chat-template-kwargs": Refused("Give chat_template_kwargs in each call, or use --chat-template."),
    "--chat-template-content-format": Refused("Leave it out: the template tells which it takes.", idle=("auto",)),
    "--max-logprobs": Refused("Leave it out: a call may ask for 20.", idle=("20",)),
    "--logprobs-mode": Refused(
        "Leave it out: logprobs are the model's own, before penalties and temperature.", idle=("raw_logprobs",)
    ),
    "--return-tokens-as-token-ids": Refused("Give return_token_ids in each call."),
    "--enable-force-include-usage": Refused("Give stream_options.include_usage in each call."),
    "--structured-outputs-config": Refused("Leave it out: llguidance holds every answer to its schema."),
    "--tool-parser-plugin --reasoning-parser-plugin": Refused(
        "Register a reply format, and name its file in --plugins."
    ),
    "--logits-processors": Refused("Only Python takes one, as a request's logits_processor."),
    "--enable-prompt-embeds": Refused("Only Python takes embeddings, as Prompt(embeds=rows)."),
    "--scheduling-policy": Refused("Leave it out: calls are served in the order of their arrival.", idle=("fcfs",)),
    "--enable-sleep-mode": Refused("Leave it out: Python's runner.sleep() needs no setting, and no route calls it."),
    "--speculative-config -sc --spec-method --spec-model --spec-tokens": Refused(
        "Use --speculation, as in '{method: ngram, tokens: 4}'."
    ),
    "--lora-modules": Refused("Use --adapters '{NAME: FOLDER}'."),
    "--language-model-only": Refused("Use --max-images 0, which refuses images and videos but saves no memory."),
    "--limit-mm-per-prompt": Refused("Use --max-images."),
    "--mm-processor-kwargs": Refused("Use --max-pixels."),
    "--allowed-local-media-path": Refused("Use --allow-media-folder."),
    "--allowed-media-domains": Refused("Use --allow-media-host, once for each."),
    "--allowed-origins": Refused("Use --allow-origin, once for each."),
    "--rope-scaling --rope-theta": Refused("Put it in --config-overrides."),
    "--kv-cache-memory-bytes --num-gpu-blocks-override": Refused("Use --kv-cache-tokens."),
    "--kv-transfer-config --kv-events-config": Refused("Leave it out: servers do not share their caches."),
    "--kv-offloading-size --kv-offloading-backend": Refused(
        "Cache pages cannot be offloaded. --kv-cache-dtype fp8 makes room for more."
    ),
    "--disable-sliding-window": Refused(
        "Leave it out: a model's windows always apply. --max-model-len limits a request."
    ),
    "--block-size": Refused("Leave it out: pages have one size."),
    "--enforce-eager": Refused(
        "Leave it out: graphs are always used. --no-warmup captures each when it is first needed."
    ),
    "--cudagraph-capture-sizes --max-cudagraph-capture-size": Refused(
        "Leave it out: the model and the limits on a batch decide the graphs' sizes."
    ),
    "--compilation-config -O -cc --optimization-level": Refused("Leave it out: torch.compile is not used."),
    "--attention-backend --mm-encoder-attn-backend --moe-backend": Refused(
        "Leave it out: the model and the card decide the kernels."
    ),
    "--no-async-scheduling": Refused("Leave it out: it cannot be turned off."),
    "--no-enable-chunked-prefill": Refused("Leave it out. --max-num-batched-tokens is the size of a chunk."),
    "--pipeline-parallel-size -pp": Refused("There is no pipeline parallelism. Use --tensor-parallel.", idle=("1",)),
    "--data-parallel-size -dp": Refused("Start a server for each replica, behind a proxy.", idle=("1",)),
    "--api-server-count -asc": Refused(
        "One process answers all calls. For more, put replicas behind a proxy.", idle=("1",)
    ),
    "--decode-context-parallel-size -dcp": Refused(
        "There is no context parallelism. Use --tensor-parallel.", idle=("1",)
    ),
    "--enable-eplb --eplb-config": Refused("Leave it out: experts never move between ranks."),
    "--distributed-executor-backend": Refused(
        "Leave it out. For several machines, start the command with torchrun.", idle=("mp",)
    ),
    "--nnodes --node-rank --master-addr --master-port": Refused(
        "Give it to torchrun, and start the command with that."
    ),
    "--device-ids": Refused("Set the variable CUDA_VISIBLE_DEVICES."),
    "--cpu-offload-gb": Refused("Weights cannot be offloaded. Use --quantization or --tensor-parallel.", idle=("0",)),
    "--tokenizer --tokenizer-mode": Refused(
        "The tokenizer is read from the model's folder. Put its files there.", idle=("auto",)
    ),
    "--skip-tokenizer-init": Refused("Leave it out: /v1/completions takes token ids, with or without a tokenizer."),
    "--tokenizer-revision --code-revision": Refused("Use --revision, which applies to all of the model's files."),
    "--config-format": Refused("Use a checkpoint in transformers' format, with a config.json.", idle=("auto", "hf")),
    "--hf-config-path": Refused("Put what differs from the model's config.json in --config-overrides."),
    "--download-dir": Refused("Set the variable HF_HUB_CACHE."),
    "--hf-token": Refused("Set the variable HF_TOKEN."),
    "--ssl-keyfile --ssl-certfile --ssl-ca-certs": Refused("Let a proxy in front of the server do TLS."),
    "--uds": Refused("Use --host and --port. There is no Unix socket."),
    "--middleware": Refused("Let a proxy in front of the server do its work."),
    "--root-path": Refused("Let a proxy in front of the server take the prefix off."),
    "--enable-log-requests --max-log-len --enable-log-outputs": Refused(
        "Leave it out: a caller's text is never logged."
    ),
    "--disable-uvicorn-access-log": Refused("Use --log-level warning."),
    "--otlp-traces-endpoint --collect-detailed-traces": Refused(
        "No traces are sent. Use /metrics, and the request ids in the log."
    ),
    "--config": Refused("Give the YAML file in place of the model, with this program's settings."),
}


class _Flag(argparse.Action):
    meaning: Meaning

    def __call__(self, parser: object, arguments: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        match self.meaning:
            case Same(setting, constant=bool(constant)):
                setattr(arguments, setting, constant)
            case Same(_, dict(values)) if value not in values:
                arguments.refusals += (f"{flag} is {value!r}, but here it must be one of {', '.join(values)}.",)
            case Same(setting, values):
                setattr(arguments, setting, value if values is None else values[value])
            case Needless(reason):
                print(f"note: {flag} is not needed: {reason}.", file=sys.stderr)
            case Refused(_, idle) if value in idle:
                print(f"note: {flag} {value} is not needed: it is the default here.", file=sys.stderr)
            case Refused(advice):
                arguments.refusals += (f"{flag} is a flag of vLLM's. {advice}",)


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """What cannot be done is added to the arguments' `refusals`, so that one start names all of it."""
    for spellings, meaning in FLAGS.items():
        hidden: Any = dict.fromkeys(("help", "dest", "default"), argparse.SUPPRESS)
        action = parser.add_argument(*spellings.split(), action=_Flag, nargs=_values_of(meaning), **hidden)
        assert isinstance(action, _Flag)
        action.meaning = meaning


def _values_of(meaning: Meaning) -> int | str | None:
    """As argparse's `nargs`."""
    match meaning:
        case Same(constant=None) | Needless(takes_value=True):
            return None
        case Refused(_, idle):
            return None if idle else "*"
    return 0
