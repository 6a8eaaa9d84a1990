"""Hub models: what is downloaded, and what runs from a cache that we or other programs have filled."""

from contextlib import contextmanager
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from tqdm import tqdm

from model_executor import CheckpointError, ConfigError, PoolingParams, Prompt, RequestError
from model_executor.cli import main
from model_executor.loaders import hub as client
from model_executor.loaders.checkpoint import Checkpoint
from tests.loaders.test_weight_files import rename_weights
from tests.models.test_processors import letter_tokenizer, noise
from tests.support import tiny_vl
from tests.support.adapters import assert_batch_matches, by_hand, configure
from tests.support.exporting import answer, export
from tests.support.mock_hub import REPO, Hub, serving
from tests.support.tiny_pooling import save_bert, save_modules, words, write_json
from tests.support.tiny_text import copy_of

TRANSFORMERS_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
MODULE_FILES = (
    "modules.json",
    "1_Pooling/config.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)
TEXT = words(9)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """It has an empty cache. Our waits between tries are noted in `waits`, and take no time."""
    hub = Hub()
    hub.cache, hub.waits = tmp_path_factory.mktemp("cache"), []
    with serving(hub) as address:
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(client, "time", SimpleNamespace(sleep=hub.waits.append))
        yield hub


@contextmanager
def offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield


def fetch(*names):
    """One by one, as transformers does."""
    for name in names:
        hf_hub_download(REPO, name)


@pytest.fixture
def llama(saved, hub, tmp_path):
    folder = copy_of(saved("llama")[0], tmp_path / "llama")
    hub.publish(folder)
    return folder


@pytest.fixture
def embedder(hub, tmp_path):
    save_bert(tmp_path)
    save_modules(tmp_path, ("Pooling", {"pooling_mode": "mean"}), ("Normalize", None))
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": {}})
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 20})
    hub.publish(tmp_path)
    return tmp_path


def test_weights_come_only_when_asked_for_and_other_files_never(hub, llama):
    for name in ("modeling.py", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "1_P/config.json"):
        write_json(llama / name, {})
    hub.publish(llama)
    checkpoint = Checkpoint(REPO)
    assert sorted(hub.downloaded) == ["1_P/config.json", "config.json", "generation_config.json"]
    assert checkpoint.tensors().shapes == Checkpoint(REPO).tensors().shapes == Checkpoint(str(llama)).tensors().shapes
    assert hub.downloaded[3:] == ["model.safetensors"]


def test_what_the_cache_lacks_is_named(hub, llama, caplog):
    with offline(), pytest.raises(CheckpointError, match="is not a folder, and cannot be downloaded"):
        Checkpoint(REPO)
    with pytest.raises(CheckpointError, match="'owner/typo' is neither a folder nor a model"):
        Checkpoint("owner/typo")
    Checkpoint(REPO)
    with offline(), pytest.raises(CheckpointError, match=r"model\.safetensors of owner/name is not in the cache"):
        Checkpoint(REPO).tensors()


@pytest.mark.parametrize("then", ["inspect", "interrupted small files", "interrupted weights"])
def test_a_cached_model_outlives_a_new_commit_until_that_is_whole(then, hub, llama, saved, start):
    old, new = answer(start(REPO)), saved("llama", num_hidden_layers=2)[0]
    commit = hub.publish(new)
    if then == "inspect":
        assert main(["inspect", REPO, "--device", "cpu"]) == 0
    elif then == "interrupted small files":
        hub.fail(f"{commit}/config.json", 403)
        assert answer(start(REPO)) == old
    else:
        hub.fail(f"{commit}/model.safetensors", 403)
        with pytest.raises(CheckpointError, match="cannot be downloaded"):
            start(REPO)
    with offline():
        assert answer(start(REPO)) == old
    Checkpoint(REPO).tensors()
    with offline():
        assert answer(start(REPO)) == answer(start(new)) != old


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("method", "part"), [("GET", "/api/"), ("GET", "/tree/"), ("HEAD", "/config.json"), ("GET", "/model.safetensors")]
)
def test_a_busy_hub_is_asked_again(method, part, status, hub, llama):
    hub.fail(part, status, method=method)
    assert Checkpoint(REPO).tensors().shapes
    assert not hub.failures


def test_waits_are_as_long_as_the_hub_asks_and_come_to_an_end(hub, llama):
    hub.fail("/api/", 429, **{"Retry-After": "20"})
    hub.fail("/api/", 503, times=9)
    with pytest.raises(CheckpointError, match="503"):
        Checkpoint(REPO)
    assert hub.waits == [20, 2, 4]


def test_a_cached_model_does_not_wait_long_for_a_busy_hub(hub, llama, caplog):
    shapes = Checkpoint(REPO).tensors().shapes
    hub.fail("/api/", 503, times=9)
    assert Checkpoint(REPO).tensors().shapes == shapes
    assert hub.waits == [1] and "Using the cached owner/name" in caplog.text


@pytest.mark.parametrize(
    ("missing", "listed"),
    [*((name, False) for name in (*MODULE_FILES, "tokenizer_config.json")), ("modules.json", True)],
)
def test_pooling_from_a_partial_snapshot_is_refused_until_pooling_is_given(missing, listed, hub, embedder, start):
    names = [name for name in (*TRANSFORMERS_FILES, *MODULE_FILES) if name != missing]
    if listed:
        snapshot_download(REPO, allow_patterns=names)
    else:
        fetch(*names)
    whole = start(embedder)
    with offline():
        runner = start(REPO)
        for task in ("embed", "token_embed"):
            with pytest.raises(RequestError, match=f"no {missing}.*give `pooling`"):
                runner.pool([5, 6], PoolingParams(task=task))
            given = runner.pool([5, 6], PoolingParams(task=task, pooling="mean"))
            assert given[0].equal(whole.pool([5, 6], PoolingParams(task=task))[0])
        runner.dummy_pooler_run(2)
    Checkpoint(REPO)  # online
    with offline():
        assert start(REPO).embed(TEXT).equal(whole.embed(TEXT))


def by_us():
    fetch(*TRANSFORMERS_FILES)
    Checkpoint(REPO).tensors()


def by_the_first_release():
    snapshot_download(REPO, allow_patterns=list(TRANSFORMERS_FILES))


def by_the_client():
    snapshot_download(REPO)


def by_sentence_transformers():
    fetch(*TRANSFORMERS_FILES)
    with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
        fetch("modules.json")


@pytest.mark.parametrize(
    ("download", "client_keeps_lists"),
    [
        (by_the_first_release, True),
        (by_the_client, True),
        (by_the_client, False),
        (by_us, False),
        (by_sentence_transformers, False),
    ],
)
def test_a_whole_download_without_modules_pools_offline(
    download, client_keeps_lists, hub, tmp_path, start, monkeypatch
):
    save_bert(tmp_path)
    hub.publish(tmp_path)
    download()
    if not client_keeps_lists:
        monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", None)
    with offline():
        assert start(REPO).embed(TEXT).equal(start(tmp_path).embed(TEXT))


def test_generation_runs_from_a_partial_snapshot_but_no_export_is_made(hub, llama, start, tmp_path, caplog, capsys):
    fetch("config.json", "model.safetensors")
    with offline():
        assert answer(start(REPO)) == answer(start(llama))
        assert "no generation_config.json of owner/name" in caplog.text
        assert export(REPO, tmp_path / "out") == 2 and "no generation_config.json" in capsys.readouterr().err
    fetch("generation_config.json")
    with offline():
        assert export(REPO, tmp_path / "out") == 2 and "no modules.json" in capsys.readouterr().err
        assert export(REPO, tmp_path / "out", runner="generate") == 0


def test_pictures_are_refused_without_the_processors_settings(hub, tmp_path, start):
    tiny_vl.build().save_pretrained(tmp_path)
    letter_tokenizer(knows_markers=True).save_pretrained(tmp_path)
    write_json(tmp_path / "preprocessor_config.json", {"image_mean": 0.1})
    prompt = Prompt(text="b<|IMAGE_START|><|image@placeholder|><|IMAGE_END|>", images=[noise(56, 56)])
    hub.publish(tmp_path)
    fetch(*(path.name for path in tmp_path.iterdir() if path.name not in client.PROCESSOR_FILES))
    with offline():
        runner = start(REPO)
        assert answer(runner) == answer(start(tmp_path))
        with pytest.raises(RequestError, match=r"no preprocessor_config\.json"):
            answer(runner, prompt)
    assert answer(start(REPO), prompt) == answer(start(tmp_path), prompt)


@pytest.mark.parametrize("alone", [False, True])
def test_an_adapter_that_is_not_implemented_is_refused_before_any_weights_come(alone, hub, llama, start):
    write_json(llama / "adapter_config.json", {"peft_type": "LORA", "use_dora": True})
    if alone:
        (llama / "config.json").unlink()
    hub.publish(llama)
    with pytest.raises(CheckpointError, match="owner/name has use_dora"):
        start(REPO)
    assert "model.safetensors" not in hub.downloaded


def test_an_adapter_comes_from_the_hub_and_then_from_the_cache(hub, saved, start, tmp_path):
    folder, base = saved("llama")
    merged = by_hand(base, tmp_path, 4, ["v_proj"])
    configure(tmp_path, base_model_name_or_path=str(folder))
    hub.publish(tmp_path)
    assert_batch_matches(start(folder, adapters={"a": REPO}), {"a": merged})
    with offline():
        assert_batch_matches(start(REPO), {None: merged})


def test_an_adapter_that_the_cache_only_lists_is_refused(hub, llama, start):
    write_json(llama / "adapter_config.json", {"peft_type": "LORA"})
    hub.publish(llama)
    by_the_first_release()
    with offline(), pytest.raises(CheckpointError, match=r"adapter_config\.json"):
        start(REPO)


@pytest.mark.parametrize("sharded", [False, True])
def test_the_weights_that_the_config_names_are_the_ones_downloaded(sharded, hub, llama, start):
    rename_weights(llama, sharded)
    hub.publish(llama)
    assert answer(start(REPO)) == answer(start(llama))
    assert "model.safetensors" not in hub.downloaded
    with offline():
        assert answer(start(REPO)) == answer(start(llama))


@pytest.mark.parametrize("revision", ["v1", "refs/pr/1", None], ids=["tag", "pull request", "commit"])
def test_a_revision_is_kept_apart_from_main(revision, hub, llama, saved, start):
    newer, revision = saved("llama", num_hidden_layers=2)[0], revision or hub.head
    hub.refs[revision] = hub.head
    hub.publish(newer)
    expected = {"main": answer(start(newer)), revision: answer(start(llama))}
    assert expected["main"] != expected[revision]
    assert {name: answer(start(REPO, revision=name)) for name in expected} == expected
    with offline():
        assert {name: answer(start(REPO, revision=name)) for name in expected} == expected


def test_a_revision_that_cannot_be_had_is_named(hub, llama, start):
    start(REPO)
    with pytest.raises(CheckpointError, match="owner/name has no branch, tag or commit 'v2'"):
        start(REPO, revision="v2")
    with offline(), pytest.raises(CheckpointError, match="at the revision 'v2'"):
        start(REPO, revision="v2")
    with pytest.raises(ConfigError, match="is a folder"):
        start(llama, revision="v2")
    for bad in ("../main", "/main", "", 1.1):
        with pytest.raises(ConfigError, match="must be a hub branch"):
            start(REPO, revision=bad)


def test_commands_take_the_revision(hub, llama, saved, start, tmp_path):
    hub.refs["v1"] = hub.head
    hub.publish(saved("llama", num_hidden_layers=2)[0])
    assert export(REPO, tmp_path / "out", revision="v1") == 0
    assert answer(start(tmp_path / "out")) == answer(start(llama))
    assert main(["check", REPO, "--revision", "v1", "--device", "cpu"]) == 0


def test_a_download_shows_its_bytes(hub, llama, capsys):
    checkpoint = Checkpoint(REPO)
    assert not capsys.readouterr().err
    checkpoint.tensors()
    shown, size = capsys.readouterr().err, tqdm.format_sizeof((llama / "model.safetensors").stat().st_size)
    assert "Downloading owner/name: 100%" in shown and f"{size}/{size}" in shown and "files" not in shown


@pytest.mark.parametrize("message", ["Invalid credentials in Authorization header", "Unauthorized"])
@pytest.mark.parametrize(
    ("method", "part"), [("GET", "/api/"), ("GET", "/tree/"), ("HEAD", "/config.json"), ("GET", "/model.safetensors")]
)
def test_a_401_says_how_to_log_in(method, part, message, hub, llama):
    hub.fail(part, 401, times=9, method=method, **{"X-Error-Message": message})
    with pytest.raises(CheckpointError, match="hf auth login"):
        Checkpoint(REPO).tensors()


def test_a_model_too_large_for_the_host_is_refused_before_its_download(hub, llama, start):
    with pytest.raises(ConfigError, match=r"The weights take 524288\.0 GiB, but the host has .* free.*inspect"):
        start(REPO, config_overrides={"vocab_size": 2**40})
    assert "model.safetensors" not in hub.downloaded


def test_a_real_model_online_and_offline():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    shapes = Checkpoint(model).tensors().shapes
    assert shapes["model.embed_tokens.weight"] == (49152, 576)
    with offline():
        assert Checkpoint(model).tensors().shapes == shapes
        assert Checkpoint(model).unavailable("modules.json") is None
