"""From process start to a ready runner, with an empty kernel cache and then again."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from model_executor.types.errors import ConfigError
from model_executor.types.settings import Settings

_CHILD = """
import json, sys, time
from model_executor import Runner
runner = Runner(**json.load(sys.stdin))
phases = {run.kind: round(run.seconds, 2) for run in runner.warmup_report}
print(json.dumps({"ready": time.time(), "phases": phases}))
"""


def time_startup(settings: Settings) -> Iterator[dict[str, Any]]:
    given = json.dumps({**vars(settings), "sampling": settings.sampling.given()})
    with tempfile.TemporaryDirectory() as cache:
        for name in ("startup, empty caches", "startup, again"):
            start, environment = time.time(), {**os.environ, "TRITON_CACHE_DIR": cache}
            child = subprocess.run(
                [sys.executable, "-c", _CHILD], input=given, env=environment, text=True, capture_output=True
            )
            if child.returncode:
                raise ConfigError(f"The runner did not start: {child.stderr.strip().rpartition(os.linesep)[2]}")
            report = json.loads(child.stdout.splitlines()[-1])
            yield {"workload": name, "seconds": report["ready"] - start, "phases": report["phases"]}
