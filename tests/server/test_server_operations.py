"""What an operator sees of a server: its log, its metrics, its version and its names."""

import logging
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from model_executor import ModelExecutorError, __version__
from model_executor.server.hosting import Server
from model_executor.server.options import ServerOptions
from tests.support import mock_hub
from tests.support.serving import ROOT, SMALL, Api, eventually, healthy, hosted, launched
from tests.support.tiny_text import with_tokenizer

SECRET = "hunter2"


@pytest.fixture(scope="module")
def folder(saved, tmp_path_factory):
    return with_tokenizer(saved("llama")[0], tmp_path_factory.mktemp("text"))


@pytest.fixture
def runner(start, folder):
    return start(folder)


def test_each_call_has_a_line_and_an_id_but_none_of_its_text(runner, caplog):
    caplog.set_level(logging.DEBUG, "model_executor")
    with hosted(runner) as api:
        ids = ["abc-123", "a" * 128, "a" * 129, f"{SECRET} x", ""]
        echoed = [api.http.get("/version", headers={"x-request-id": each}).headers["x-request-id"] for each in ids]
        api.post(f"/v1/completions?q={SECRET}", prompt=SECRET, max_tokens=1)
        api.post("/v1/completions", prompt="a", **{SECRET: 1})
        api.http.get(f"/v1/models/{SECRET}")
        api.http.get(f"/{SECRET}")
        refused = api.http.get("/version", headers={"host": f"{SECRET}.example.com"})
    assert echoed[:2] == ids[:2] and all(re.fullmatch("[0-9a-f]{32}", each) for each in echoed[2:])
    assert all(f"id={each}\n" in caplog.text for each in [*echoed, refused.headers["x-request-id"]])
    for line in (
        "POST /v1/completions 200",
        "POST /v1/completions 400",
        "GET /v1/models/{name} 404",
        "GET unknown 404",
    ):
        assert line in caplog.text
    assert SECRET not in caplog.text


def test_a_failed_generation_is_logged_and_counted_whether_or_not_it_streams(runner, caplog):
    runner.model.norm.weight.data.fill_(float("nan"))
    with hosted(runner) as api:
        assert api.post("/v1/completions", prompt="a").status_code == 500
        assert "error" in api.events("/v1/completions", prompt="a")[-1]
        eventually(lambda: api.metric("http_requests_total", route="/v1/completions", status="500") == 2)
    errors = [record.message for record in caplog.records if record.levelno == logging.ERROR]
    assert len(errors) == 2 and all(" 500 " in line and "NaN" in line for line in errors)


def test_metrics_exist_from_the_start_and_time_generation_and_pooling(runner):
    def scrape():
        answer = api.http.get("/metrics", headers={"accept": "application/openmetrics-text; version=1.0.0"})
        assert answer.headers["content-type"].startswith("application/openmetrics-text")
        samples = (each for family in text_string_to_metric_families(answer.text) for each in family.samples)
        return {(each.name.removeprefix("model_executor_"), *each.labels.values()): each.value for each in samples}

    with hosted(runner) as api:
        before = scrape()
        api.post("/v1/completions", prompt="a", max_tokens=5, ignore_eos=True)
        api.post("/v1/embeddings", input=["a", "b"])
        after = scrape()
        assert api.http.get("/metrics").headers["content-type"].startswith("text/plain")
    assert before["info", "m", __version__] == 1
    for key, count in {
        ("http_requests_total", "/v1/embeddings", "200"): 1,
        ("http_requests_total", "/v1/embeddings", "500"): 0,
        ("requests_total", "length"): 1,
        ("inter_token_latency_seconds_count",): 4,
        ("request_duration_seconds_count", "generate"): 1,
        ("request_duration_seconds_count", "pooling"): 2,
        ("request_queue_time_seconds_count", "pooling"): 2,
    }.items():
        assert (before[key], after[key]) == (0, count), key
    queued, total = (after[f"request_{name}_seconds_sum", "generate"] for name in ("queue_time", "duration"))
    first, gaps = after["time_to_first_token_seconds_sum",], after["inter_token_latency_seconds_sum",]
    assert 0 < queued < first < first + gaps <= total


def test_the_version_the_tokenizer_and_several_names(runner):
    with hosted(runner, served_model_name=["m", "other"], api_key="none") as api:
        assert api.http.get("/version").json() == {"version": metadata.version("model-executor")}
        info = api.http.get("/tokenizer_info").json()
        assert (info["eos_token"], info["chat_template"]) == (
            runner.tokenizer.eos_token,
            runner.tokenizer.chat_template,
        )
        assert [model.id for model in api.client.models.list()] == ["m", "other"]
        assert api.client.completions.create(model="other", prompt="a", max_tokens=1).model == "m"
        assert api.post("/v1/completions", model="third", prompt="a").status_code == 404
        for path in ("/version", "/tokenizer_info"):
            assert api.http.get(path, headers={"authorization": "Bearer wrong"}).status_code == 401


@pytest.mark.slow
def test_a_server_whose_engine_has_died_answers_503_and_then_fails(runner):
    with Server(ServerOptions(port=0, shutdown_timeout=0.5)) as server, ThreadPoolExecutor(1) as pool:
        serving, api = pool.submit(server.serve, runner), Api(server.url)
        eventually(lambda: healthy(api))
        runner.close()
        assert api.http.get("/health").json()["error"]["code"] == "engine_dead"
        with pytest.raises(ModelExecutorError, match="engine has died"):
            serving.result(60)


@pytest.mark.slow
def test_the_command_logs_its_start_its_calls_and_its_end_with_times(folder):
    with launched(folder, "--log-level", "INFO", "-tp", "1") as api:
        api.complete("a", max_tokens=1)
        api.process.send_signal(signal.SIGTERM)
        assert api.process.wait() == 0
        log = api.process.stderr.read()
    for line in (
        f"model-executor {__version__} serves m on cpu in float32, with a cache of 8192 tokens",
        "POST /v1/completions 200",
        "SIGTERM: shutting down within 25 s",
        "The server has stopped",
    ):
        assert re.search(rf"^\d{{4}}-\d\d-\d\dT[\d:+-]+ INFO {line}", log, re.MULTILINE), log


def stop_while_loading(model, flags, environment, reached, number):
    command = [sys.executable, "-m", "model_executor", "serve", str(model), "--port", "0", *SMALL, *flags]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, cwd=ROOT, env=os.environ | environment
    ) as process:
        try:
            eventually(lambda: reached() or process.poll() is not None)
            process.send_signal(number)
            _, log = process.communicate(timeout=120)  # The ranks hold the pipe too, so its end is also theirs.
        finally:
            process.kill()
    assert process.returncode == 0 and f"INFO {number.name}: shutting down at once." in log, log
    assert "Ready" not in log and "Traceback" not in log, log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_does_not_wait_for_a_download(number, folder, tmp_path):
    downloading, over = threading.Event(), threading.Event()

    class Stalling(mock_hub.Hub):
        def answer(self, method, path):
            if path.endswith(".safetensors"):
                downloading.set()
                over.wait()
            return super().answer(method, path)

    hub = Stalling()
    hub.publish(folder)
    with mock_hub.serving(hub) as address:
        environment = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        try:
            stop_while_loading(mock_hub.REPO, [], environment, downloading.is_set, number)
        finally:
            over.set()


def test_sigterm_while_ranks_load_leaves_none_of_them(folder, tmp_path):
    loading = tmp_path / "loading"
    plugin = tmp_path / "stall.py"
    plugin.write_text(
        "import pathlib, sys, threading\n"
        "if sys.argv == ['-c']:  # in the other rank\n"
        f"    pathlib.Path({str(loading)!r}).touch()\n"
        "    threading.Event().wait()\n"
    )
    flags = ["-tp", "2", "--plugins", str(plugin)]
    stop_while_loading(folder, flags, {"TMPDIR": str(tmp_path)}, loading.exists, signal.SIGTERM)
    assert not list(tmp_path.glob("model-executor-*"))


@pytest.mark.slow
def test_a_log_that_nobody_reads_stops_nothing(folder):
    with launched(folder) as api:
        for _ in range(500):  # A pipe holds 64 KiB.
            api.http.get("/version", headers={"x-request-id": "a" * 128}, timeout=60)
        os.read(api.process.stderr.fileno(), 1 << 16)
        api.process.send_signal(signal.SIGTERM)
        assert api.process.wait() == 0 and re.search(r"WARNING \d+ lines were dropped", api.process.stderr.read())
