"""Loads a checkpoint's tokenizer with transformers' own classes, never with code from the checkpoint."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from model_executor.core.checkpoint_file import read_json_object, read_start, read_text
from model_executor.core.errors import CheckpointError
from model_executor.core.values import first_line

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
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (*_VOCABULARIES, "merges.txt", *_SETTINGS, *_TEMPLATES)


def has_tokenizer(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in _VOCABULARIES)


def load_tokenizer(folder: Path) -> PreTrainedTokenizerBase | None:
    """None where the folder has no vocabulary."""
    vocabulary = next((name for name in _VOCABULARIES if os.path.lexists(folder / name)), None)
    if vocabulary is None:
        return None
    settings = {name: read_json_object(folder / name) for name in ("config.json", *_SETTINGS)}
    with _in_plain_utf8(folder, vocabulary) as source:
        try:
            tokenizer = _load(source / vocabulary, settings)
            # Some settings are first used here, and a word this long needs the [UNK] that a cut vocab.txt lacks.
            tokenizer.encode("x" * 200 if vocabulary == "vocab.txt" else "", verbose=False)
        except Exception as error:  # tokenizers raises bare Exceptions, and transformers whatever a bad file leads to
            raise CheckpointError(
                f"Cannot load the tokenizer from {folder / vocabulary}: {first_line(error)}"
            ) from error
    _keep_digits(tokenizer)
    if (folder / _TEMPLATES[0]).exists() and not read_text(folder / _TEMPLATES[0]).strip():
        tokenizer.chat_template = ""  # It overrides any other, as in transformers, and `Chat` refuses it by name.
    elif not tokenizer.chat_template:  # transformers reads this file only for a processor
        tokenizer.chat_template = settings["chat_template.json"].get("chat_template") or None
    return tokenizer


@contextmanager
def _in_plain_utf8(folder: Path, vocabulary: str) -> Iterator[Path]:
    """The folder, or a copy of the tokenizer's files where an editor has saved one in another encoding.

    transformers would take a byte order mark or a Git LFS pointer for a part of the template or the vocabulary.
    """
    used = ["config.json", vocabulary, *_SETTINGS, *_TEMPLATES, *["merges.txt"] * (vocabulary == "vocab.json")]
    starts = {path: read_start(path) for path in _matching(folder, used)}
    marked = [
        path for path, start in starts.items() if path.suffix != ".model" and json.detect_encoding(start) != "utf-8"
    ]
    if not marked:
        yield folder
        return
    with TemporaryDirectory() as scratch:
        for path in starts:
            (copy := scratch / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            copy.write_bytes(read_text(path).encode() if path in marked else path.read_bytes())
        yield Path(scratch)


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    """Unlike `Path.glob` in some versions of Python, this finds broken links too."""
    return [folder / name for pattern in patterns for name in glob.glob(pattern, root_dir=folder)]


def _load(vocabulary: Path, settings: dict[str, dict[str, Any]]) -> Any:
    import transformers  # takes seconds, which a model without a tokenizer need not spend

    config, model = settings["tokenizer_config.json"], settings["config.json"]
    class_name = config.get("tokenizer_class") or model.get("tokenizer_class") or ""
    named = getattr(transformers, class_name.removesuffix("Fast"), None)
    # AutoTokenizer calls whatever has this name, and AutoProcessor, for one, would offer to run the folder's code.
    if named is not None and not (isinstance(named, type) and issubclass(named, transformers.PreTrainedTokenizerBase)):
        raise ValueError(f"its tokenizer_class, {class_name}, is not a tokenizer.")
    built_in = named is not None if class_name else "auto_map" not in config
    if not built_in and vocabulary.name == "tokenizer.json":
        return transformers.PreTrainedTokenizerFast.from_pretrained(vocabulary.parent)
    if not built_in and vocabulary.name == "tokenizer.model":
        return _load_sentencepiece(vocabulary, _listed_as_special(config, settings["special_tokens_map.json"]))
    # AutoTokenizer would read config.json through AutoConfig, which refuses some published files.
    model_config = transformers.PreTrainedConfig()
    if (model_type := model.get("model_type", "")) in transformers.CONFIG_MAPPING:
        model_config = transformers.CONFIG_MAPPING[model_type]()
    model_config.tokenizer_class = class_name or None
    return transformers.AutoTokenizer.from_pretrained(vocabulary.parent, config=model_config, trust_remote_code=False)


def _load_sentencepiece(path: Path, special: list[str]) -> Any:
    """ERNIE's kind of folder: a SentencePiece BPE model behind a remote-code class that adds no token to a prompt.

    That class keeps the listed tokens and the model's user-defined pieces whole. Left to itself, transformers 5
    takes either a list or the pieces.
    """
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
    from transformers import AddedToken, LlamaTokenizer

    model = ModelProto.FromString(path.read_bytes())
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        raise ValueError("it is not a SentencePiece BPE model, and the folder's own tokenizer code is never run.")
    tokenizer = LlamaTokenizer.from_pretrained(
        path.parent,
        add_prefix_space=model.normalizer_spec.add_dummy_prefix,
        add_bos_token=False,
        add_eos_token=False,
        extra_special_tokens=[model.trainer_spec.unk_piece, *special],  # An empty list would mean every control piece.
    )
    added = tokenizer.get_added_vocab()
    whole = [piece.piece for piece in model.pieces if piece.type == piece.USER_DEFINED]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in whole if text not in added])
    tokenizer.add_tokens([AddedToken(text, normalized=False, special=True) for text in special])
    return tokenizer


def _listed_as_special(config: dict[str, Any], token_map: dict[str, Any]) -> list[str]:
    """As transformers 4 reads them, for which the remote code is written: a newer config outdates the map."""
    files = [config] if "added_tokens_decoder" in config else [config, token_map]
    listed = [token for file in files for token in file.get("additional_special_tokens") or ()]
    return [token["content"] if isinstance(token, dict) else token for token in listed]


def _keep_digits(tokenizer: Any) -> None:
    """ERNIE's digits can arrive marked as special tokens, which would drop every number from an answer."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not any(t.special and t.content.isdecimal() for t in tokenizer.added_tokens_decoder.values()):
        return
    state = json.loads(backend.to_str())
    for token in state["added_tokens"]:
        token["special"] &= not token["content"].isdecimal()
    backend.__setstate__(json.dumps(state).encode())  # tokenizers has no call that takes the mark off a token
