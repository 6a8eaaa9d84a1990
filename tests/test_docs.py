"""The manual: its examples run as they are written, its links lead somewhere, and its limits are the code's.

A model's name is a folder if there is one, so the examples run where each hub id is the path of a tiny checkpoint.
"""

import contextlib
import io
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from PIL import Image

from model_executor import Runner, SamplingParams
from model_executor.api import job
from model_executor.cli import COMMANDS, _parse, main, vllm_flags
from model_executor.cli.files import MAX_LINE
from model_executor.config import checks, settings_file
from model_executor.config.checks import MOST_DRAFTS
from model_executor.config.settings import Settings
from model_executor.core import params
from model_executor.core.checkpoint_file import MAX_TEXT_BYTES
from model_executor.core.registry import REGISTRIES
from model_executor.kernels.experts import _UNPACKED_BYTES
from model_executor.kernels.low_rank import MAX_ADAPTERS
from model_executor.loaders.plugins import import_plugins
from model_executor.media import images, videos
from model_executor.requests import admission, schema_limits, schema_rules
from model_executor.server import (
    calls,
    completions,
    generating,
    hosting,
    media,
    messages,
    sampling,
    scoring,
    service,
    tokenizing,
    tools,
)
from model_executor.server.access import Keys
from model_executor.server.app import Gate, make_app
from model_executor.server.options import ServerOptions
from tests.support import architectures, plugin_models, tiny, tiny_vl
from tests.support.ernie_layouts import paddle_tensors
from tests.support.published import PUBLISHED
from tests.support.serving import ROOT, Api, eventually, healthy
from tests.support.tiny_pooling import save_bert
from tests.support.tiny_text import with_tokenizer

PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# The examples that are not run here, by how they start. Any other must run.
NOT_RUN = {
    "scripts/test": "It runs this file.",
    "pip install ./examples/starcoder2": "test_plugins.py installs it.",
    "import json\nimport torch": "test_export_static.py runs this loop, in a process without the package.",
    "model: ibm-granite/": "test_settings.py loads it.",
    "model-executor bench configs/shapes/": "It needs an 80 GB GPU. test_bench.py runs the command on a tiny model.",
    "from agents import ": "It needs a trained model. test_server_agents.py runs this SDK with one.",
    "model-executor tune ": "It needs a GPU.",
    "model-executor serve baidu/ERNIE-4.5-300B-A47B-PT ": "It starts 8 ranks. test_parallel.py starts fewer.",
    "torchrun ": "It needs two machines. test_parallel.py runs torchrun on one.",
}
# The only changes to an example's text: this one has the sizes of a real layer, 2 GB, and asks for a GPU.
SMALLER = {"moe-layers": {"2560": "64", "1536": "32", "512": "16", '"cuda"': '"cpu"'}}


def prose(path):
    return FENCED.sub("", path.read_text())


def examples(page):
    """(language, source) for each block, and for each command of a shell block."""
    for language, source in FENCED.findall(PAGES[page].read_text()):
        for each in source.replace("\\\n", "").splitlines() if language == "sh" else [source]:
            yield language, each


def runnable(page):
    return [(language, source) for language, source in examples(page) if not source.startswith(tuple(NOT_RUN))]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A tiny checkpoint under each name that the examples and their configs use."""
    root, raw = tmp_path_factory.mktemp("stand-ins"), tmp_path_factory.mktemp("raw")
    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 32768}
    plugin_models.save(raw / "starcoder2", "Starcoder2Config", **sizes)
    shutil.copytree(raw / "starcoder2", root / "path/to/checkpoint")
    shutil.copytree(raw / "starcoder2", root / "bigcode/starcoder2-3b")
    for name, model in {
        "ibm-granite/granite-3.1-1b-a400m-instruct": tiny.build("granite-moe", **sizes),
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny.build("llama", **sizes),
        "openai-community/gpt2": architectures.build("gpt2"),
        "baidu/ERNIE-4.5-21B-A3B-PT": tiny.build("ernie-moe", **sizes),
        "baidu/ERNIE-4.5-VL-28B-A3B-PT": (vision := tiny_vl.build(**sizes)),
        "HuggingFaceTB/SmolVLM-256M-Instruct": vision,
    }.items():
        model.generation_config.eos_token_id = list(range(2, 34))  # so that answers are short
        model.save_pretrained(raw / name)
        with_tokenizer(raw / name, root / name, **{"template": None} if model is vision else {})
    save_bert(root / "sentence-transformers/all-MiniLM-L6-v2")
    save_bert(root / "cross-encoder/ms-marco-MiniLM-L6-v2", "BertForSequenceClassification", num_labels=1)
    shutil.copytree(PUBLISHED / "ERNIE-4.5-300B-A47B-PT", root / "baidu/ERNIE-4.5-300B-A47B-PT")  # for `inspect`
    return root


@pytest.fixture
def reader(stand_ins, tmp_path, monkeypatch, capsys):
    """In a folder with the configs, the stand-ins and the files that the examples read, and without the hub."""
    for folder in (ROOT / "configs", *stand_ins.iterdir()):
        (tmp_path / folder.name).symlink_to(folder)
    for name in ("photo.jpg", "cat.jpg"):
        Image.effect_mandelbrot((84, 56), (-2, -1, 1, 1), 50).save(tmp_path / name)
    (tmp_path / "texts.csv").write_text("id,text\n1,a cat\n2,a dog\n")
    (tmp_path / "my-model.yaml").write_text("model: path/to/checkpoint\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "no-cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(admission, "secrets", SimpleNamespace(token_bytes=bytes))  # or an answer may end at once
    import_plugins(())
    with contextlib.ExitStack() as stack:
        for registry in REGISTRIES:
            stack.callback(registry.update, dict(registry))
            stack.callback(registry.clear)
        yield Reader(stack, monkeypatch, capsys)


class Reader:
    """Types one page's examples, in order. It has a method for each language."""

    def __init__(self, stack, monkeypatch, capsys):
        self.stack, self.monkeypatch, self.capsys = stack, monkeypatch, capsys
        self.names, self.changes = {"__name__": "manual"}, {}

    def python(self, source):
        for old, new in self.changes.items():
            source = source.replace(old, new)
        assert set(re.findall(r"https?://[^/\"]+", source)) <= set(self.changes.values()), "It calls another server."
        exec(source, self.names)
        for name in re.findall(r"^def (test_\w+)", source, re.MULTILINE):
            self.names[name]()
        for name in re.findall(r"^(\w+) = Runner", source, re.MULTILINE):
            self.stack.enter_context(self.names[name])
        for name in re.findall(r'@register_scheme\("(\w+)"\)', source):
            self.yaml(f"model: ibm-granite/granite-3.1-1b-a400m-instruct\nquantization: {name}")
        assert self.capsys.readouterr().out.strip() or "print(" not in source

    def sh(self, line):
        words = shlex.split(line, comments=True)
        while "=" in words[0]:
            self.monkeypatch.setenv(*words.pop(0).split("="))
        self.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"Hello\n"))))
        match words:
            case ["model-executor", "serve", *_]:
                self._serve(words[1:])
            case ["model-executor" | "scripts/model-executor", *arguments]:
                assert main(arguments) == 0, self.capsys.readouterr()
            case ["python", "-m", module, *arguments]:
                self.monkeypatch.setattr(sys, "argv", [module, *arguments])
                self.monkeypatch.delitem(sys.modules, module, raising=False)
                runpy.run_module(module, run_name="__main__")
            case _:
                pytest.fail(f"Teach this test to run {line!r}, or give the reason in NOT_RUN.")
        return self.capsys.readouterr().out

    def _serve(self, arguments):
        """On a free port, which the page's clients then call in place of the default one."""
        command = [sys.executable, "-m", "model_executor", *arguments, "--port", "0"]
        options = {"stderr": subprocess.PIPE, "text": True, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
        process = self.stack.enter_context(subprocess.Popen(command, **options))
        self.stack.callback(process.kill)
        line = process.stderr.readline()
        assert line.startswith("Listening on "), line
        api, default = Api(line.split()[-1]), ServerOptions()
        eventually(lambda: process.poll() is not None or healthy(api))
        assert process.poll() is None, process.stderr.read()
        self.changes[f"http://{default.host}:{default.port}"] = api.url

    def console(self, source):
        command, *shown = source.splitlines()
        assert set(shown) - {"..."} <= set(self.sh(command.removeprefix("$ ")).splitlines())

    def yaml(self, source):
        Path("example.yaml").write_text(source)
        with Runner.from_yaml("example.yaml", warmup=False, kv_cache_tokens=64) as runner:
            assert runner.generate("Hello", SamplingParams(max_new_tokens=2))[0].token_ids

    def json(self, source):
        Path("prompts.jsonl").write_text(source)

    def toml(self, source):
        installed = tomllib.loads((ROOT / "examples/starcoder2/pyproject.toml").read_text())
        assert tomllib.loads(source)["project"]["entry-points"] == installed["project"]["entry-points"]

    def text(self, diagram):
        """Its rows are the layers that import-linter checks, in their order."""
        contract, *_ = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
        drawn = [name for line in diagram.splitlines() for name in line.split("   ")[0].split()]
        assert sorted(drawn) == sorted(re.findall(r"\w+", " ".join(contract["layers"])))
        ranks = [next(i for i, layer in enumerate(contract["layers"]) if name in layer.split()) for name in drawn]
        assert ranks == sorted(ranks)


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)])
def test_examples(page, reader):
    reader.changes |= SMALLER.get(page, {})
    if page == "moe-layers":
        reader.names["state_dict"] = paddle_tensors(tiny_vl.build(moe_num_experts=64, num_hidden_layers=2))
    for language, source in runnable(page):
        getattr(reader, language)(source)
    if page == "batches":
        results = [json.loads(line) for line in Path("results.jsonl").read_text().splitlines()]
        assert sorted((each["line"], each.get("id")) for each in results) == [(1, None), (2, "q2"), (3, None)]
    if page == "embed-command":
        with Runner.from_yaml("configs/minilm.yaml") as runner:
            assert np.allclose(np.load("vectors.npy"), runner.embed(["a cat", "a dog"]), atol=1e-3)
    if page == "moe-layers":
        assert reader.names["y"].shape == (4, 64) and torch.isfinite(reader.names["y"]).all()


@pytest.mark.parametrize("start", NOT_RUN)
def test_an_example_that_is_not_run_exists_and_has_valid_arguments(start):
    sources = [source for page in PAGES for _, source in examples(page) if source.startswith(start)]
    assert sources
    for source in sources:
        if found := re.search(r"(?:^model-executor|-m model_executor) (.*)", source):
            _parse(shlex.split(found[1], comments=True))


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(PAGES[page])):
        name, _, anchor = link.partition("#")
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], link
    assert page == "README" or f"(docs/{page}.md)" in PAGES["README"].read_text()


@pytest.mark.parametrize("page", PAGES)
def test_source_paths(page):
    """From the repository's root, or from the package's."""
    package = ROOT / "model_executor"
    folders = [each.name for each in package.iterdir() if each.is_dir()]
    first = "|".join([r"\.ci", "configs", "docs", "examples", "model_executor", "scripts", "tests", *folders])
    for path in re.findall(rf"(?<![\w/.-])(?:{first})/(?:[\w./-]*\w)?", PAGES[page].read_text()):
        assert (ROOT / path).exists() or (package / path).exists(), path


def test_the_flags_and_commands_that_are_named_exist(capsys):
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert re.search(rf"^\| \[.*`{command}`.*\]\(", PAGES["command-line"].read_text(), re.MULTILINE), command
    flag = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
    with pytest.raises(SystemExit):
        main(["--help"])
    known = set(flag.findall(capsys.readouterr().out))
    vllms = set(flag.findall(" ".join(vllm_flags.FLAGS)))
    for page, path in PAGES.items():
        assert set(flag.findall(prose(path))) <= known | (vllms if page == "from-vllm" else set()), page


@pytest.mark.parametrize(
    ("page", "heading", "options"),
    [
        ("server", "Options", ServerOptions),
        ("configuration", "Settings", Settings),
        ("configuration", "Sampling", SamplingParams),
    ],
)
def test_every_option_is_listed(page, heading, options):
    table = PAGES[page].read_text().partition(f"## {heading}")[2].partition("##")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert sorted(listed) == sorted(spec.name for spec in fields(options))


def test_the_steps_create_all_that_the_systemd_unit_needs():
    steps, _, unit = (ROOT / "deploy/model-executor.service").read_text().partition("[Unit]")
    paths = re.findall(r"/opt/[\w-]+|/etc/\S+", unit)
    assert len(paths) == 3
    for needed in (*paths, "python3-dev"):
        assert needed in steps and f"`{needed}`" in PAGES["deployment"].read_text(), needed
    [user] = re.findall(r"^User=(.*)", unit, re.MULTILINE)
    assert re.search(rf"useradd .* {user}$", steps, re.MULTILINE)


def test_every_route_is_listed():
    listed = re.findall(r"`(?:GET |POST )?(/[^`]+)`", PAGES["server"].read_text())
    routes = {route.path_format.replace("{name}", "NAME") for route in make_app(Gate(Keys(None))).routes}
    assert set(listed) == routes


@pytest.mark.parametrize("page", ["command-line", "quantization"])
def test_the_copy_that_inspect_leaves_out_is_stated(page):
    assert f"up to {_UNPACKED_BYTES / 2**30} GiB of experts" in PAGES[page].read_text()


def test_the_limits_are_the_codes():
    stated = dict(re.findall(r"^\| (.*?) \| (.*?) \|", PAGES["limits"].read_text(), re.MULTILINE))
    for name, numbers in {
        "samples of one prompt (`n`)": [params.MAX_SAMPLES],
        "`guided_regex`, `guided_grammar`, or all of `guided_choice`": [params.MAX_GRAMMAR_CHARACTERS],
        "a JSON schema": [schema_limits.MAX_CHARACTERS, schema_limits.MAX_PATTERN_PROPERTIES],
        "an object in a schema": [schema_limits.MAX_PROPERTIES, schema_limits.MAX_OPTIONAL_RUN],
        "a schema's nesting": [schema_limits.MAX_NESTING, schema_limits.MAX_LINKED_NESTING],
        "a schema's numbers": [schema_rules.MAX_BOUND_DIGITS, schema_rules.MAX_RULE_CHARACTERS],
        "the digits of a schema's `multipleOf` values": [
            schema_limits.MAX_REMAINDERS,
            schema_limits.MAX_FACTOR,
            schema_limits.ROUND_REMAINDERS,
        ],
        "an image or frame, as stored": [images.MAX_PIXELS, images.MAX_SIDE],
        "a video file": [videos.MAX_FRAMES, videos.MAX_TOTAL_PIXELS / (1920 * 1080 * 3600)],
        "the body, and again the media that it names": [ServerOptions.max_body_mb],
        "time for the body to arrive": [service.BODY_TIMEOUT],
        "sequences in progress when a call arrives": [ServerOptions.max_queue],
        "memory that the calls in progress hold": [service.MIN_QUEUE_BYTES / 2**30],
        "tokens of a stream that wait for its client": [job.MAX_UNREAD, job.MAX_UNREAD_IN_JOB],
        "time in which a client reads nothing": [hosting.SEND_TIMEOUT],
        "time to finish after SIGTERM or Ctrl-C": [ServerOptions.shutdown_timeout],
        "prompts' logprobs that `echo` repeats for `n`": [completions.MAX_REPEATED_LOGPROBS],
        "`n`": [generating.MAX_CHOICES],
        "prompts times `n`, inputs, queries or documents": [calls.MAX_SEQUENCES],
        "passages that `/v2/rerank` makes of its documents": [scoring.MAX_PASSAGES],
        "messages or input items, and again the parts or blocks of one": [messages.MAX_MESSAGES],
        "tools": [tools.MAX_TOOLS],
        "ids for `/detokenize`": [tokenizing.MAX_DETOKENIZED],
        "top logprobs": [generating.MAX_LOGPROBS],
        "stop strings": [sampling.MAX_STOPS, sampling.MAX_STOP_LENGTH],
        "`stop_token_ids`": [sampling.MAX_STOP_IDS],
        "`bad_words`": [sampling.MAX_BAD_WORD_CHARACTERS],
        "token ids in `bad_words_ids`, and again in `sequence_bias`": [sampling.MAX_RULE_IDS],
        "`no_repeat_ngram_size`": [sampling.MAX_NGRAM],
        "images and videos": [ServerOptions.max_images],
        "video frames given as a list": [media.MAX_LISTED_FRAMES],
        "time to fetch all the media": [ServerOptions.media_timeout],
        "redirects for a URL": [media.MAX_REDIRECTS],
        "drafts for a request in one step (`speculation.tokens`)": [MOST_DRAFTS],
        "adapters that are loaded at once": [MAX_ADAPTERS],
        "a settings file": [settings_file.MAX_BYTES / 2**10, settings_file.MAX_DEPTH],
        "what YAML aliases repeat": [settings_file.MAX_ALIASED],
        "a line of `--input`, or a CSV field": [MAX_LINE],
        "a checkpoint's config or index": [MAX_TEXT_BYTES / 2**20],
        "the file that `chat_template` names": [checks.MAX_TEMPLATE_BYTES / 2**20],
    }.items():
        assert list(map(int, re.findall(r"\b\d+\b", stated[name].replace(",", "")))) == numbers, name
