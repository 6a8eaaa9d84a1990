"""Models split over real processes, which talk over gloo on loopback."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from model_executor import (
    ConfigError,
    PoolingParams,
    Prompt,
    RankError,
    Runner,
    SamplingParams,
    register_layer,
    register_model,
)
from model_executor.api import startup
from model_executor.config.settings import Settings
from model_executor.core.batch import StepShape
from model_executor.layers import RMSNorm
from model_executor.models.llama import Llama
from model_executor.parallel import launch
from model_executor.parallel.group import BrokenLinkError, Group
from model_executor.parallel.torchrun import common_settings
from tests.core.test_registry import restored_registries  # noqa: F401
from tests.models.test_real_models import GRANITE, QUESTION
from tests.support import tiny_vl
from tests.support.serving import ROOT, SMALL, Api, eventually, hosted, launched
from tests.support.tiny import assert_matches, token_ids
from tests.support.tiny_pooling import hidden_of, save_bert
from tests.support.tiny_text import copy_of, with_tokenizer
from tests.weights.test_quantization import answer

PARAMS = SamplingParams(seed=0, max_new_tokens=6, ignore_eos=True, logprobs=5, prompt_logprobs=5)
LIMITS = {"max_num_batched_tokens": 32, "max_num_seqs": 4}
PATIENT = ["--shutdown-timeout", "300"]  # A busy machine is slow.
SPLITS = [(2, False), (2, True), *(pytest.param(4, whole, marks=pytest.mark.slow) for whole in (False, True))]


def workers_of(runner):
    return [psutil.Process(worker.pid) for worker in runner._parts.engine.worker.link.ranks.workers]


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def listening_on(processes):
    return {each.laddr.ip for p in processes for each in p.net_connections() if each.status == psutil.CONN_LISTEN}


@torch.no_grad()
def assert_does_everything(runner, reference):
    ids = token_ids(45)
    embeds, hidden = reference.model.embed_tokens(torch.tensor(ids)), reference.model(torch.tensor([ids]))[0][0]
    for result in runner.generate([ids, token_ids(3), token_ids(1), token_ids(17), token_ids(9)], PARAMS):
        assert_matches(result, reference)

    def assert_close(actual, expected):
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-3)

    mixed = Prompt(token_ids=ids[:5] + [0] * 35 + ids[40:], embeds=embeds[5:40], embed_ranges=[(5, 40)])
    assert_close(runner.pool([mixed], PoolingParams(task="token_embed", normalize=False))[0], hidden)
    with runner.session() as session:
        assert_close(session.step(embeds=embeds[:20]), hidden[:20])
        twin = session.fork()  # Its first step copies a page, on every rank.
        assert_close(twin.step(token_ids=ids[20:21]), hidden[20:21])
        assert_close(torch.cat(runner.step([session, twin], embeds=[embeds[20:21], embeds[21:22]])), hidden[20:22])


@pytest.mark.parametrize(("ranks", "whole_experts"), SPLITS)
def test_ernie_moe_matches_transformers(saved, start, ranks, whole_experts):
    folder, reference = saved("ernie-moe", vocab_size=257)
    runner = start(folder, tensor_parallel=ranks, expert_parallel=whole_experts, warmup=True, **LIMITS)
    assert_does_everything(runner, reference)
    workers = workers_of(runner)
    assert len(workers) == ranks - 1 and listening_on([psutil.Process(), *workers]) == {"127.0.0.1"}
    runner.close()
    assert all(map(is_gone, workers))


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "whole_experts"), SPLITS)
def test_images_match_transformers(tmp_path, start, ranks, whole_experts):
    (reference := tiny_vl.build()).save_pretrained(tmp_path)
    runner = start(tmp_path, tensor_parallel=ranks, expert_parallel=whole_experts, **LIMITS)
    prompts = list(tiny_vl.prompts().values())
    for given, result in zip(prompts, runner.generate(prompts, tiny_vl.params(prompt_logprobs=5)), strict=True):
        tiny_vl.assert_matches(result, given, reference)


@pytest.mark.slow
def test_granite_gives_the_tokens_of_one_rank():
    tokens = []
    for ranks in (1, 2):
        settings = {"device": "cpu", "warmup": False, "kv_cache_tokens": 256}  # in its own bfloat16
        with Runner(GRANITE, tensor_parallel=ranks, **settings) as runner:
            (result,) = runner.chat(QUESTION, SamplingParams(temperature=0, max_new_tokens=10))
        tokens.append(result.token_ids)
    assert tokens[0] == tokens[1] and "Paris" in result.text


@pytest.mark.slow
def test_quantised_experts_and_then_a_rank_that_is_killed_while_idle(saved, start, tmp_path):
    folder, settings = with_tokenizer(saved("ernie-moe")[0], tmp_path / "m"), {"quantization": {"text_experts": "int8"}}
    runner = start(folder, tensor_parallel=2, expert_parallel=True, **settings)
    for ours, one_rank in zip(answer(runner).logprobs, answer(start(folder, **settings)).logprobs, strict=True):
        assert ours == pytest.approx(one_rank, abs=1e-3)
    with hosted(runner) as server:
        assert server.http.get("/health").status_code == 200
        workers_of(runner)[0].kill()
        eventually(lambda: server.http.get("/health").status_code == 503)
        assert "Rank 1 died" in server.http.get("/health").text


def assert_losing_a_rank_fails_the_request_and_ends_the_others(runner, fate, message):
    workers, stream = workers_of(runner), runner.stream([5], SamplingParams(max_new_tokens=900, ignore_eos=True))
    next(stream)
    workers[-1].send_signal(fate)
    with pytest.raises(RankError, match=message):
        list(stream)
    assert all(map(is_gone, workers))
    with pytest.raises(RankError, match=message):
        runner.generate([[5]])


@pytest.mark.slow
def test_qwen2_on_four_ranks_and_then_one_that_is_killed(saved, start):
    folder, reference = saved("qwen2")
    assert_does_everything(runner := start(folder, tensor_parallel=4, **LIMITS), reference)
    assert_losing_a_rank_fails_the_request_and_ends_the_others(runner, signal.SIGKILL, "Rank 3 died")


def test_qwen2_on_two_ranks_and_then_one_that_hangs(saved, start):
    folder, reference = saved("qwen2")
    assert_does_everything(runner := start(folder, tensor_parallel=2, rank_timeout=60, **LIMITS), reference)
    runner._parts.engine.worker.link.ranks.group.timeout /= 30  # only now, since a busy machine may start slowly
    assert_losing_a_rank_fails_the_request_and_ends_the_others(runner, signal.SIGSTOP, "within rank_timeout, 2 s")


def test_an_encoder_pools_a_prompt_longer_than_a_step(start, tmp_path):
    reference, prompts = save_bert(tmp_path), [token_ids(100), token_ids(7), token_ids(1)]
    runner = start(tmp_path, tensor_parallel=2, **LIMITS)
    assert runner._parts.engine.worker.model.layers[0].up_proj.weight.shape == (48, 64)
    for ids, rows in zip(
        prompts, runner.pool(prompts, PoolingParams(task="token_embed", normalize=False)), strict=True
    ):
        torch.testing.assert_close(rows, hidden_of(reference, ids), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_classes_that_no_module_holds_reach_the_other_ranks(saved, start, tmp_path):

    @register_layer("halved_norm")
    class Halved(RMSNorm):
        def forward(self, x, residual=None):
            return super().forward(x, residual) / 2

    register_model("Renamed")(Llama)
    folder = copy_of(saved("llama")[0], tmp_path / "m", architectures=["Renamed"])
    split, whole = (start(folder, tensor_parallel=ranks, layers={"rms_norm": "halved_norm"}) for ranks in (2, 1))
    for ours, one_rank in zip(answer(split).logprobs, answer(whole).logprobs, strict=True):
        assert ours == pytest.approx(one_rank, abs=1e-3)


def test_a_ranks_own_error_is_told(saved, start, tmp_path, monkeypatch):
    (tmp_path / "fussy_plugin.py").write_text(f"import os\nassert os.getpid() == {os.getpid()}, 'no licence'")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RankError, match=r"Rank 1 failed: The plugin 'fussy_plugin'.*no licence"):
        start(saved("qwen2")[0], tensor_parallel=2, plugins=["fussy_plugin"])


SLOW_START = """
import os, time
from model_executor import register_layer
from model_executor.layers import RMSNorm

waits = [12] if os.getpid() != {leader} else []

@register_layer("slow_at_first")
class SlowAtFirst(RMSNorm):
    def forward(self, *arguments):
        time.sleep(waits.pop() if waits else 0)
        return super().forward(*arguments)
"""


@pytest.mark.slow
def test_a_rank_that_is_slow_in_warm_up_is_not_taken_for_dead(saved, start, tmp_path, restored_registries):  # noqa: F811
    (plugin := tmp_path / "slow_start.py").write_text(SLOW_START.format(leader=os.getpid()))
    folder, reference = saved("qwen2")
    slow = {"plugins": [str(plugin)], "layers": {"rms_norm": "slow_at_first"}, "rank_timeout": 8}
    assert_does_everything(start(folder, tensor_parallel=2, warmup=True, **slow, **LIMITS), reference)


SCRIPT = """
import os, signal, sys
from model_executor import Runner, SamplingParams
runner = Runner(sys.argv[1], device="cpu", tensor_parallel=2, warmup=False)
hook = runner._parts.engine.worker.model.layers[1].register_forward_hook(lambda *_: os.killpg(0, signal.SIGINT))
try:
    runner.generate([[5, 6]])
except KeyboardInterrupt:
    hook.remove()
    print(runner.generate([[5, 6]], SamplingParams(temperature=0, max_new_tokens=4))[0].token_ids, flush=True)
input()
"""


@pytest.mark.slow
def test_a_script_without_a_main_guard_survives_ctrl_c_and_leaves_no_worker(saved, start, tmp_path):
    folder, script = saved("qwen2")[0], tmp_path / "script.py"
    script.write_text(SCRIPT)
    expected = start(folder).generate([[5, 6]], SamplingParams(temperature=0, max_new_tokens=4))[0].token_ids
    paths = {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | paths}
    with subprocess.Popen([sys.executable, script, folder], start_new_session=True, **options) as process:
        assert json.loads(process.stdout.readline()) == expected
        (worker,) = psutil.Process(process.pid).children()
        assert list(tmp_path.glob("model-executor-*"))
        process.kill()
    eventually(lambda: is_gone(worker))
    assert not list(tmp_path.glob("model-executor-*"))


def assert_a_stream_outlives_sigterm(api, processes):
    stream = api.complete([5], max_tokens=100, stream=True, extra_body={"ignore_eos": True})
    next(stream)
    for process in processes:
        process.terminate()
    assert len(list(stream)) == 99


def test_sigterm_to_every_process_lets_calls_finish_and_leaves_nothing(saved, tmp_path):
    with launched(saved("qwen2")[0], "--tensor-parallel", "2", *PATIENT, TMPDIR=str(tmp_path)) as api:
        (worker,) = psutil.Process(api.process.pid).children()
        assert_a_stream_outlives_sigterm(api, [worker, api.process])
        assert api.process.wait(300) == 0 and is_gone(worker)
    assert not list(tmp_path.glob("model-executor-*"))


def test_sigterm_while_the_ranks_start_leaves_nothing(saved, tmp_path):
    command = [sys.executable, "-m", "model_executor", "serve", saved("qwen2")[0], *SMALL, "--port", "0"]
    options = {"cwd": ROOT, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with subprocess.Popen([*command, "--tensor-parallel", "2"], **options) as process:
        server = psutil.Process(process.pid)
        try:
            eventually(lambda: list(tmp_path.glob("model-executor-*")) and server.children())
            (worker,) = server.children()
            eventually(lambda: "follower" in " ".join(worker.cmdline()) and worker.num_threads() > 1)
            worker.terminate()
        finally:
            process.terminate()
    eventually(lambda: is_gone(worker))
    assert not list(tmp_path.glob("model-executor-*"))


@pytest.mark.parametrize("fails", [False, True])
def test_nccl_sees_our_variables_while_it_starts_and_the_caller_never_does(monkeypatch, fails):
    """torch reads its variable in the constructor, and NCCL reads its own at the first collective."""
    ours = {"NCCL_SOCKET_IFNAME": "lo", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
    for name in ours:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NCCL_RAS_ENABLE", "1")
    before, seen = dict(os.environ), []

    class Nccl:
        Options = SimpleNamespace

        def __init__(self, *_):
            seen.append(dict(os.environ))

        def allreduce(self, *_):
            seen.append(dict(os.environ))
            if fails:
                raise RuntimeError("no peer")

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Nccl, raising=False)
    group = Group(0, 1, torch.device("cuda"), 60)
    group.connect(dist.HashStore(), loopback=True)
    assert os.environ == before
    group.device = torch.device("cpu")
    with pytest.raises(BrokenLinkError) if fails else contextlib.nullcontext():
        group.open()
    assert seen == [before | ours] * 2 and os.environ == before


@pytest.mark.slow
def test_two_torchrun_nodes_serve_one_model(saved, start, tmp_path):
    folder, log = with_tokenizer(saved("ernie-moe")[0], tmp_path / "m"), tmp_path / "log"
    # A store of torchrun's own would listen on every interface, so the nodes meet at ours, and share none.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}", "--rdzv-conf=is_host=false"]
    command += ["--local-addr=127.0.0.1", "-m", "model_executor", "serve", str(folder), *SMALL, "--port", "0"]
    command += ["--served-model-name", "m", "--tensor-parallel", "2", "--expert-parallel", *PATIENT]
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with log.open("a") as file:
        nodes = [subprocess.Popen(command, stderr=file, cwd=ROOT, env=environment) for _ in range(2)]
    try:
        eventually(lambda: "Serving m" in log.read_text() or any(node.poll() is not None for node in nodes))
        assert "Serving m" in log.read_text(), log.read_text()
        (url,) = re.findall(r"Listening on (\S+)", log.read_text())
        expected = start(folder).generate([token_ids(9)], SamplingParams(temperature=0, max_new_tokens=8))[0].text
        assert Api(url).complete(token_ids(9), temperature=0, max_tokens=8).choices[0].text == expected
        ranks = [rank for node in nodes for rank in psutil.Process(node.pid).children()]
        assert listening_on([*ranks, *(psutil.Process(node.pid) for node in nodes)]) == {"127.0.0.1"}
        assert_a_stream_outlives_sigterm(Api(url), ranks)
        assert [node.wait(300) for node in nodes] == [0, 0], log.read_text()
    finally:
        for node in nodes:
            node.terminate()
            node.wait()


def test_machines_that_were_given_different_settings_are_refused(saved, start, monkeypatch):
    folder, store = saved("ernie-moe")[0], dist.HashStore()
    place = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    for name, value in (place | {"TORCHELASTIC_RUN_ID": "run"}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("model_executor.parallel.ranks.torchrun_store", lambda _: store)
    store.set("started/1", common_settings(Settings(str(folder), expert_parallel=True, **LIMITS)))
    with pytest.raises(ConfigError, match="Rank 1 has expert_parallel True, but rank 0 has False"):
        start(folder, tensor_parallel=2, **LIMITS)
    with pytest.raises(ConfigError, match="tensor_parallel is 4, but torchrun started 2"):
        start(folder, tensor_parallel=4)


@pytest.fixture
def group_of_one(monkeypatch):
    monkeypatch.setattr(startup, "_is_split", lambda _: True)


def test_a_group_of_one_runs_its_collectives_in_the_decode_graph(saved, start, device, monkeypatch, group_of_one):
    folder, reference = saved("ernie-moe")
    runner = start(folder, device=device, expert_parallel=True, **LIMITS)
    lead, captured = runner._parts.engine.worker, []
    run = lead.link.ranks.group._run

    def noting(*arguments, **options):
        captured.append(device == "cuda" and torch.cuda.is_current_stream_capturing())
        run(*arguments, **options)

    monkeypatch.setattr(lead.link.ranks.group, "_run", noting)
    assert_does_everything(runner, reference)
    assert captured and lead.link.failure is None
    if device == "cuda":
        passes = [key for key in lead.graphs.captured if isinstance(key, StepShape)]  # The others hold the sampler.
        assert sum(captured) == 2 * len(reference.model.layers) * len(passes) > 0


@pytest.fixture
def one_card(monkeypatch):
    """All ranks on one GPU. NCCL allows that if it takes them for different machines, and then talks over loopback."""

    def start_worker(settings, rank, *rest):
        with monkeypatch.context() as patch:
            patch.setenv("NCCL_HOSTID", f"rank-{rank}")
            return launch.start_worker(settings, rank, *rest)

    for name, value in {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("model_executor.parallel.ranks.device_of", lambda first, _: first)
    monkeypatch.setattr("model_executor.parallel.ranks.start_worker", start_worker)


@pytest.mark.gpu
def test_two_nccl_ranks_on_one_card_match_transformers(saved, start, one_card):
    folder, reference = saved("ernie-moe", vocab_size=257)
    before = {name: value for name, value in os.environ.items() if "NCCL" in name}
    runner = start(folder, device="cuda", tensor_parallel=2, warmup=True, rank_timeout=60, **LIMITS)
    assert {name: value for name, value in os.environ.items() if "NCCL" in name} == before
    assert 28028 not in {each.laddr.port for each in psutil.Process().net_connections()}  # NCCL's diagnostics
    assert len(runner._parts.engine.worker.graphs.captured) == len(runner._parts.engine.worker.graph_shapes.all())
    assert_does_everything(runner, reference)
    workers = workers_of(runner)
    runner.close()
    assert all(map(is_gone, workers))


@pytest.mark.gpu
def test_two_nccl_ranks_on_one_card_and_then_one_that_is_killed(saved, start, one_card):
    folder, reference = saved("ernie-moe", vocab_size=257)
    runner = start(folder, device="cuda", tensor_parallel=2, expert_parallel=True, rank_timeout=60, **LIMITS)
    assert_does_everything(runner, reference)
    assert_losing_a_rank_fails_the_request_and_ends_the_others(runner, signal.SIGKILL, "Rank 1 died")
    runner.close()
    assert torch.ones(2, device="cuda").sum() == 2  # No kernel still waits for the lost rank.
