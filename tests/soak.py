"""Sends mixed requests to a server on loopback, a tenth of them bad or cut off, while its weights are swapped.

The model is a tiny recurrent MoE with speculation and two adapters. The run fails unless every good request gets the
answer that it gets alone, every bad one is refused, and free pages and memory end where they began.
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
import torch

from model_executor import Runner
from tests.support import tiny_delta
from tests.support.adapters import by_hand
from tests.support.serving import Api, eventually, hosted, strict_json, user
from tests.support.tiny_text import with_tokenizer

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
CLIENTS = 32
DISTINCT = 500  # requests, which each come many times
UPDATE_SECONDS = 10
MEMORY_SLACK = 16  # MiB: a leak of 1 KiB a request passes it in a full run
SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
REPETITIVE = {"logit_bias": {"70": 12, "71": 12}}  # so that some drafts are right
OPTIONS = [{"temperature": 0}, {"top_k": 5, "top_p": 0.9}, {"repetition_penalty": 1.2}, {"stop": "\n" * 9}, REPETITIVE]
WORDS = ["a", "red", "fox", "café", "jumps", "over", "the", "dog", "42", "再见"]
BAD = [
    (CHAT, "{", 400),
    (CHAT, '{"messages": []}', 400),
    (COMPLETE, '{"prompt": [999999]}', 400),
    (COMPLETE, '{"prompt": "x", "top_k": 0.5}', 400),
    (COMPLETE, '{"prompt": "x", "json_schema": {"type": "nothing"}}', 400),
    (COMPLETE, json.dumps({"prompt": "x" * 5000}), 400),
    (COMPLETE, '{"prompt": "x", "json_schema": {"const": 1}, "min_new_tokens": 5}', 400),
    (COMPLETE, '{"prompt": "x", "model": "other"}', 404),
    (COMPLETE, " " * 2**17, 413),
]


def text(draw):
    """Half of them start alike, for the prefix cache. The words are few, or the tokenizer's cache would grow."""
    return draw.choice(["", "Once upon a time, " * 3]) + " ".join(draw.choices(WORDS, k=draw.randint(1, 16)))


def model(draw):
    return draw.choice(["m", "m", "first", "second"])


def generation(draw):
    body = {"model": model(draw), "max_tokens": draw.randint(1, 16), "n": draw.choice([1, 1, 2]), "ignore_eos": True}
    body |= {"seed": draw.randrange(100), "return_token_ids": True, **draw.choice(OPTIONS)}
    if draw.random() < 0.5:
        return CHAT, body | {"messages": [user(text(draw))], "logprobs": draw.random() < 0.2}
    return COMPLETE, body | {"prompt": text(draw)} | draw.choice([{}, {}, {"echo": True, "logprobs": 2}])


def answer(response):
    assert response.status_code == 200, response.text
    return strict_json(response.text)


# Each kind of good request returns what must not depend on the others: a list of numbers or of strings.


def whole(api, draw):
    path, body = generation(draw)
    tokens = [token for choice in answer(api.post(path, **body))["choices"] for token in choice["token_ids"]]
    assert len(tokens) == body["n"] * body["max_tokens"]
    return tokens


def streamed(api, draw):
    path, body = generation(draw)
    *chunks, last = api.events(path, stream_options={"include_usage": True}, **body)
    choices = sorted((choice for chunk in chunks for choice in chunk["choices"]), key=lambda choice: choice["index"])
    tokens = [token for choice in choices for token in choice["token_ids"]]
    assert len(tokens) == last["usage"]["completion_tokens"] == body["n"] * body["max_tokens"]
    return tokens


def responses(api, draw):
    body = {"model": model(draw), "input": text(draw), "max_output_tokens": 16, "temperature": 0}
    return [part["text"] for item in answer(api.post("/v1/responses", **body))["output"] for part in item["content"]]


def messages(api, draw):
    body = {"model": model(draw), "messages": [user(text(draw))], "max_tokens": draw.randint(4, 16), "temperature": 0}
    return ["".join(event.get("delta", {}).get("text", "") for event in api.named_events("/v1/messages", **body))]


def schema(api, draw):
    (choice,) = answer(api.post(CHAT, messages=[user(text(draw))], json_schema=SCHEMA, seed=0))["choices"]
    assert json.loads(choice["message"]["content"]).keys() == {"on"}
    return [choice["message"]["content"]]


def pooled(api, draw):
    texts = [text(draw) for _ in range(draw.randint(1, 4))]
    if draw.random() < 0.5:
        entries = answer(api.post("/v1/embeddings", model=model(draw), input=texts))["data"]
        return [value for entry in entries for value in entry["embedding"]]
    return [entry["score"] for entry in answer(api.post("/score", queries=text(draw), documents=texts))["data"]]


def bad(api, draw):
    path, content, status = draw.choice(BAD)
    response = api.http.post(path, content=content)
    assert response.status_code == status and response.json()["error"]["message"], response.text


def cut_off(api, draw):
    """Leaves in the middle of its body, right after it, or while the answer is being generated."""
    path, body = generation(draw)
    content = json.dumps(body | {"max_tokens": 800, "stream": draw.random() < 0.5})
    call = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
    with socket.create_connection(("127.0.0.1", httpx.URL(api.url).port)) as connection:
        connection.sendall(draw.choice([call, call, call[:-9]]))
        time.sleep(draw.choice([0, draw.random()]))


SHARES = {whole: 30, streamed: 30, responses: 8, messages: 8, schema: 4, pooled: 10, bad: 5, cut_off: 5}


def request(number):
    """Its kind, and the source of all else about it."""
    draw = random.Random(number % DISTINCT)
    return draw.choices(list(SHARES), list(SHARES.values()))[0], draw


def save_models(folder):
    """Two sets of weights, in the folders 0 and 1, and the adapters."""
    built = tiny_delta.build("qwen3.5-moe", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    for seed, name in enumerate(("first", "second")):
        by_hand(built, folder / name, 4 + seed, ("q_proj", "o_proj", "out_proj"), seed)
    for version in "01":
        built.save_pretrained(folder / "weights")
        with_tokenizer(folder / "weights", folder / version)
        torch.save(built.state_dict(), folder / f"{version}.pt")
        with torch.no_grad():
            for weight in built.parameters():
                weight *= 1 + 0.2 * torch.randn_like(weight)


def runner_of(folder, version, **settings):
    adapters = {name: folder / name for name in ("first", "second")}
    return Runner(
        folder / str(version), device="cpu", dtype="float32", max_model_len=1024, adapters=adapters, **settings
    )


def answers_alone(folder, version, numbers):
    """From a runner that has loaded these weights, with one request at a time, no drafts and no prefix cache."""
    answers = {}
    with runner_of(folder, version, prefix_caching=False, max_num_seqs=1) as runner, hosted(runner) as api:
        for number in numbers:
            kind, draw = request(number)
            if kind not in (bad, cut_off):
                alone = kind(api, draw)
                answers[number] = pytest.approx(alone, abs=1e-4) if kind is pooled else alone
    return answers


def serve(folder, orders):
    """The server's process. Its cache is small enough for preemption, and its step for prompts to go in chunks."""
    settings = {"speculation": "ngram", "kv_cache_tokens": 512, "max_num_batched_tokens": 128, "max_num_seqs": CLIENTS}
    with runner_of(folder, 0, **settings) as runner, hosted(runner, max_body_mb=0.1) as api:
        orders.send(api.url)
        for version in iter(orders.recv, None):
            runner.update_weights(torch.load(folder / f"{version}.pt"))
            orders.send(None)


class Trainer:
    """Swaps the server's two sets of weights. The set in use is an update's number modulo 2."""

    def __init__(self, orders):
        self._orders = orders
        self.begun = self.done = 0

    @contextlib.contextmanager
    def updating(self):
        def update():
            while not stop.wait(UPDATE_SECONDS):
                self.begun += 1
                self._orders.send(self.begun % 2)
                self._orders.recv()
                self.done += 1

        stop, thread = threading.Event(), threading.Thread(target=update, daemon=True)
        thread.start()
        yield
        stop.set()
        thread.join()


def send(api, trainer, expected, numbers):
    """The count of each kind, once the server is idle again. A request that meets an update may get either set."""

    def one(number):
        kind, draw = request(number)
        try:
            oldest = trainer.done
            given = kind(api, draw)
            allowed = [expected[update % 2].get(number % DISTINCT) for update in range(oldest, trainer.begun + 1)]
            assert given in allowed, f"{given}, and alone {allowed}"
        except Exception as error:
            raise SystemExit(f"FAILED: request {number} ({kind.__name__}): {error!r}") from None
        return kind.__name__

    pool = ThreadPoolExecutor(CLIENTS)
    try:
        with trainer.updating():
            counts = Counter(pool.map(one, numbers))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    eventually(lambda: api.metric("requests_running") == api.metric("requests_waiting") == 0)
    return counts


def soak(requests, folder):
    save_models(folder)
    distinct = range(min(requests, DISTINCT))
    expected = [answers_alone(folder, version, distinct) for version in (0, 1)]
    orders, far_end = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(folder, far_end), daemon=True)
    process.start()
    far_end.close()
    api, trainer, server = Api(orders.recv()), Trainer(orders), psutil.Process(process.pid)
    pages = [api.metric("kv_cache_free_pages")]
    send(api, trainer, expected, distinct)  # for allocators and caches to reach their working size
    memory, began = [server.memory_info().rss / 2**20], time.monotonic()
    counts = send(api, trainer, expected, range(requests))
    memory.append(server.memory_info().rss / 2**20)
    pages.append(api.metric("kv_cache_free_pages"))
    print(f"{requests} requests in {time.monotonic() - began:.0f} s: {dict(counts.most_common())}")
    events = {
        "updates": trainer.done,
        "aborts": api.metric("requests_total", reason="abort"),
        **{name: api.metric(f"{name}_total") for name in ("preemptions", "cached_tokens", "accepted_tokens")},
    }
    print("since the start:", ", ".join(f"{count:.0f} {name}" for name, count in events.items()))
    print("free pages and states {:.0f} -> {:.0f}, memory {:.1f} -> {:.1f} MiB".format(*pages, *memory))
    orders.send(None)
    process.join()
    faults = {
        "pages or states were lost": pages[0] != pages[1],
        f"memory grew by more than {MEMORY_SLACK} MiB": memory[1] > memory[0] + MEMORY_SLACK,
        "the server did not stop cleanly": process.exitcode != 0,
        **{f"there were no {name}": not count for name, count in events.items()},
    }
    if any(faults.values()):
        sys.exit(f"FAILED: {'; '.join(fault for fault, found in faults.items() if found)}.")
    print("PASSED")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000, help="how many to send (%(default)s)")
    parser.add_argument("--minutes", type=float, default=60, help="give up after so many (%(default)s)")
    arguments = parser.parse_args()
    for number in (signal.SIGALRM, signal.SIGTERM):  # Leaving by an exception also ends the server.
        signal.signal(number, lambda *_: sys.exit("FAILED: stopped, or out of time."))
    signal.alarm(max(int(arguments.minutes * 60), 1))
    with tempfile.TemporaryDirectory() as temporary:
        soak(arguments.requests, Path(temporary))
