import contextlib
import functools
import gc
import os
import signal

import pytest
import torch

# A background job starts with Ctrl-C ignored, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Triton reads this when it is imported. Without a GPU, its kernels run in the interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Closing a runner collects garbage. Walking all that has been imported would take longer than most tests."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton's bindings report the frozen objects as leaks, after the summary.


@pytest.fixture(autouse=True)
def leave_the_card_free():
    """Tests in other processes need the memory that torch would keep."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """saved(family, **config_changes) -> (folder, the transformers model that wrote it). Treat both as read-only."""
    from tests.support import tiny

    @functools.cache
    def save(family, **changes):
        folder, reference = tmp_path_factory.mktemp(family), tiny.build(family, **changes)
        reference.save_pretrained(folder)
        return folder, reference

    return save


@pytest.fixture
def start():
    """Makes small runners, by default on the CPU, and closes them after the test."""
    from model_executor import Runner

    with contextlib.ExitStack() as stack:
        defaults = {"device": "cpu", "warmup": False, "max_num_seqs": 16, "kv_cache_tokens": 4096}
        yield lambda model, **settings: stack.enter_context(Runner(model=model, **defaults | settings))
