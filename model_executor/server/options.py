"""The server's own settings: the keywords of `serve` and, with dashes, the command's flags."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from model_executor.core.errors import ConfigError, suggest
from model_executor.core.values import BadValue, Check, check_fields, number, option, whole

KEY_VARIABLE = "MODEL_EXECUTOR_API_KEY"


def _word(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise BadValue("a string that is not empty.")
    return value.strip()


def _several(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _keys(value: Any) -> tuple[str, ...]:
    keys = _several(value)
    if not keys or not all(isinstance(key, str) and key.strip() for key in keys):
        # Not `BadValue`, whose message would show the good keys among them.
        raise ConfigError("api_key must be a string that is not empty, or a list of one or more.")
    return tuple(key.strip() for key in keys)


def host_name(authority: str) -> str | None:
    """Of HOST or HOST:PORT, in lower case. None for anything else."""
    try:
        url = urlsplit(f"//{authority}")
        valid = url.netloc == authority and url.port != 0 and not set(authority) & set("@*, ")
    except ValueError:
        return None
    return url.hostname.removesuffix(".") if valid and url.hostname else None


def _media_hosts(value: Any) -> tuple[str, ...]:
    names = tuple(_word(each).lower() for each in _several(value))
    if not all(map(host_name, names)):
        raise BadValue("hosts such as example.com or example.com:8080, without a scheme, a path or a wildcard.")
    return names


def _own_host(value: Any) -> str:
    given = _word(value)
    name = given if given == "*" else host_name(given)
    if not name or not name.isascii():
        raise BadValue("ASCII names such as llm.example.com, without a scheme or a path; or * for any.")
    return name


def _origin(value: Any) -> str:
    """As a browser spells it."""
    given = _word(value).lower().removesuffix("/")
    scheme, _, authority = given.partition("://")
    if given != "*" and not (scheme and host_name(authority) and given.isascii()):
        raise BadValue("ASCII origins such as https://app.example.com, with a scheme and no path; or * for any.")
    return given.removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))


def _each(check: Check) -> Check:
    return lambda value: tuple(map(check, _several(value)))


def _folders(value: Any) -> tuple[str, ...]:
    paths = _several(value)
    if not all(isinstance(path, str | Path) and path and os.path.isdir(os.path.expanduser(path)) for path in paths):
        raise BadValue("folders that exist.")
    return tuple(os.path.realpath(os.path.expanduser(path)) for path in paths)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = option(_word, "127.0.0.1", "The address to listen on; 0.0.0.0 is every interface.")
    port: int = option(whole(0, 65535), 8000, "The port to listen on; 0 takes a free one.")
    api_key: Sequence[str] | None = option(_keys, None, f"A caller's key; may be repeated. Else ${KEY_VARIABLE}.")
    allow_host: Sequence[str] = option(_each(_own_host), (), "Clients may call the server this NAME; may be repeated.")
    allow_origin: Sequence[str] = option(_each(_origin), (), "Web pages of this ORIGIN may call; may be repeated.")
    served_model_name: Sequence[str] = option(
        _each(_word), (), "The model's names in the API. Else the `model` setting."
    )
    max_queue: int = option(whole(0), 4096, "Sequences that may wait, beyond max_num_seqs. Then calls get 429.")
    max_queue_mb: float | None = option(
        number(0, above=True), None, "MiB that all calls may hold. Then they get 429. Default half of the free memory."
    )
    max_body_mb: float = option(number(0, above=True), 32.0, "MiB in a call's body, and in the media that it names.")
    max_images: int = option(whole(0), 32, "Images and videos in a call.")
    media_timeout: float = option(number(0, above=True), 10.0, "Seconds to fetch all of a call's media.")
    shutdown_timeout: float = option(number(0), 25.0, "Seconds for running calls to finish after SIGTERM or Ctrl-C.")
    allow_media_host: Sequence[str] = option(_media_hosts, (), "Fetch media from this HOST[:PORT]; may be repeated.")
    allow_media_folder: Sequence[str] = option(_folders, (), "Read media from this folder; may be repeated.")

    def __post_init__(self) -> None:
        check_fields(self, ConfigError)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """None means "not given". An empty key is an error, so that a lost secret cannot leave a server open."""
        known = [spec.name for spec in fields(cls)]
        for name in given.keys() - set(known):
            raise ConfigError(f"The server has no option {name!r}. {suggest(name, known)}")
        values = {name: value for name, value in given.items() if value is not None}
        return cls(**{"api_key": os.environ.get(KEY_VARIABLE), **values})

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)
