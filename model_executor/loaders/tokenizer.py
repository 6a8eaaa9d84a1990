"""Loads a checkpoint's tokenizer with transformers' own classes, never with code from the checkpoint."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from model_executor.loaders.files import read_json_object, require_content
from model_executor.types.errors import CheckpointError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)


def load_tokenizer(folder: Path) -> PreTrainedTokenizerBase | None:
    """None where the folder has no vocabulary."""
    vocabulary = next((folder / name for name in _VOCABULARIES if (folder / name).exists()), None)
    if vocabulary is None:
        return None
    require_content(vocabulary)
    config = read_json_object(folder / "tokenizer_config.json")
    try:
        tokenizer = _load(vocabulary, config)
    except Exception as error:  # tokenizers raises bare Exceptions, and transformers whatever a bad file leads to
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"Cannot load the tokenizer from {vocabulary}: {cause}") from error
    _keep_digits(tokenizer)
    if tokenizer.chat_template is None:  # transformers reads this file only for a processor
        tokenizer.chat_template = read_json_object(folder / "chat_template.json").get("chat_template")
    return tokenizer


def _load(vocabulary: Path, config: dict[str, Any]) -> Any:
    import transformers  # takes seconds, which a model without a tokenizer need not spend

    folder = vocabulary.parent
    class_name = config.get("tokenizer_class")
    built_in = hasattr(transformers, class_name.removesuffix("Fast")) if class_name else "auto_map" not in config
    if not built_in and vocabulary.name == "tokenizer.json":
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if not built_in and vocabulary.name == "tokenizer.model":
        return _load_sentencepiece(vocabulary)
    # AutoTokenizer would read config.json through AutoConfig, which refuses some published files.
    model_type = read_json_object(folder / "config.json").get("model_type", "")
    model_config = transformers.PreTrainedConfig()
    if model_type in transformers.CONFIG_MAPPING:
        model_config = transformers.CONFIG_MAPPING[model_type]()
    return transformers.AutoTokenizer.from_pretrained(folder, config=model_config, trust_remote_code=False)


def _load_sentencepiece(path: Path) -> Any:
    """ERNIE's kind of folder: a SentencePiece BPE model behind a remote-code class that adds no token to a prompt."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
    from transformers import LlamaTokenizer

    model = ModelProto.FromString(path.read_bytes())
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        raise ValueError("it is not a SentencePiece BPE model, and the folder's own tokenizer code is never run.")
    return LlamaTokenizer.from_pretrained(
        path.parent, add_prefix_space=model.normalizer_spec.add_dummy_prefix, add_bos_token=False, add_eos_token=False
    )


def _keep_digits(tokenizer: Any) -> None:
    """ERNIE's digits can arrive marked as special tokens, which would drop every number from an answer."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not any(t.special and t.content.isdecimal() for t in tokenizer.added_tokens_decoder.values()):
        return
    state = json.loads(backend.to_str())
    for token in state["added_tokens"]:
        token["special"] &= not token["content"].isdecimal()
    backend.__setstate__(json.dumps(state).encode())  # tokenizers has no call that takes the mark off a token
