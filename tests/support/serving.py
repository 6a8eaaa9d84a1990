"""Servers on loopback, in a process of their own or around a test's runner, and ways to talk to them."""

import base64
import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from model_executor.server.hosting import Server
from model_executor.server.options import ServerOptions

ROOT = Path(__file__).parents[2]
SMALL = ["--device", "cpu", "--dtype", "float32", "--no-warmup", "--kv-cache-tokens", "8192"]


class Api:
    """The official client, and plain HTTP for what it hides or would not send."""

    def __init__(self, url, key="none"):
        import openai  # here, so that a machine without it can still collect the GPU tests beside these

        self.url, self.client = url, openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        self.http = httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=300, trust_env=False)

    def chat(self, content, **options):
        messages = content if isinstance(content, list) and "role" in content[0] else [user(content)]
        return self.client.chat.completions.create(model="m", messages=messages, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="m", prompt=prompt, **options)

    def post(self, path, **body):
        return self.http.post(path, content=json.dumps(body))

    def events(self, path, **body):
        *events, done, nothing = self.post(path, stream=True, **body).text.split("\n\n")
        assert (done, nothing) == ("data: [DONE]", "")
        return [strict_json(event.removeprefix("data: ")) for event in events]

    def named_events(self, path, **body):
        """Of a stream in which each event has a name, and none marks the end."""
        *frames, nothing = self.post(path, stream=True, **body).text.split("\n\n")
        names, texts = zip(*(frame.split("\ndata: ") for frame in frames), strict=True)
        events = list(map(strict_json, texts))
        assert [f"event: {event['type']}" for event in events] == list(names) and not nothing
        return events

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [each for family in families for each in family.samples if each.name == f"model_executor_{name}"]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())


def connect(api, path, body):
    """A client that has sent its call, and reads nothing."""
    connection, content = socket.create_connection(("127.0.0.1", httpx.URL(api.url).port)), json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
    connection.sendall(f"{head}\r\n\r\n{content}".encode())
    return connection


def user(content):
    return {"role": "user", "content": content}


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def eventually(condition):
    deadline = time.monotonic() + 300  # only so that a failure is no hang
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def healthy(api):
    with contextlib.suppress(httpx.TransportError):
        return api.http.get("/health").status_code == 200


@contextlib.contextmanager
def launched(config, *flags, key="none", **environment):
    """`model-executor serve` on a free port, once it is healthy."""
    command = [sys.executable, "-m", "model_executor", "serve", str(config), "--port", "0", "--served-model-name", "m"]
    options = {"stderr": subprocess.PIPE, "text": True, "cwd": ROOT, "env": os.environ | environment}
    with subprocess.Popen([*command, *SMALL, *flags], **options) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Listening on http://127.0.0.1:"), line
            api = Api(line.split()[-1], key)
            api.process = process
            eventually(lambda: process.poll() is not None or healthy(api))
            assert process.poll() is None, process.stderr.read()
            yield api
        finally:
            process.kill()
            assert "Traceback" not in (log := process.stderr.read()), log


@contextlib.contextmanager
def hosted(runner, **options):
    with Server(ServerOptions(**{"port": 0, "served_model_name": "m", **options})) as server:
        server.attach(runner)
        api = Api(server.url)
        api.service = server._gate.service
        yield api
