"""Fields that vLLM's clients send."""

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from tests.support.serving import hosted, user
from tests.support.tiny_text import with_tokenizer

CHAT_DEFAULTS = {
    "priority": 0,
    "use_beam_search": False,
    "length_penalty": 1,
    "echo": False,
    "add_special_tokens": False,
    "include_reasoning": True,
}


@pytest.fixture
def api(saved, start, tmp_path):
    """Its tokenizer begins a text with the token 1."""
    tokenizer = AutoTokenizer.from_pretrained(with_tokenizer(saved("llama")[0], tmp_path))
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save_pretrained(tmp_path)
    with hosted(start(tmp_path)) as api:
        yield api


def test_a_field_that_is_not_supported_may_have_its_default(api):
    def chat(**fields):
        return api.post("/v1/chat/completions", messages=[user("Hi")], max_tokens=3, temperature=0, **fields).json()

    assert chat(**CHAT_DEFAULTS)["choices"] == chat()["choices"]
    for name, default in CHAT_DEFAULTS.items():
        assert chat(**{name: not default})["error"]["param"] == name


def test_a_text_may_bring_its_own_special_tokens(api):
    def echo(prompt, **fields):
        answer = api.post("/v1/completions", prompt=prompt, echo=True, max_tokens=0, logprobs=0, **fields).json()
        return answer["choices"][0]["logprobs"]["tokens"]

    assert echo("<s>Hi", add_special_tokens=False) == echo("Hi") == ["<s>", "H", "i"]


def test_an_empty_text_has_only_its_special_tokens(api):
    assert api.post("/tokenize", prompt="").json()["tokens"] == [1]
    assert api.post("/tokenize", prompt="", add_special_tokens=False).json()["count"] == 0
