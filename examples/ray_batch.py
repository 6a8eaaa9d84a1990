"""Answers each {"prompt": ...} of a JSONL file on a Ray cluster, with one runner a worker. Other columns are kept.

    pip install "ray[data]"
    python examples/ray_batch.py Qwen/Qwen3-8B prompts.jsonl answers --workers 8

Without $RAY_ADDRESS, Ray starts a cluster on this machine. On several, all must reach the model and both paths.
"""

import argparse
from itertools import count, repeat
from typing import Any

import ray

from model_executor import Runner, SamplingParams

ROWS_AT_ONCE = 2048  # Several times max_num_seqs, so that a runner is seldom left with only its longest answers.


class Answerer:
    def __init__(self, config: str, params: SamplingParams) -> None:
        self.runner = Runner.from_yaml(config)
        self.params = params

    def __call__(self, rows: dict[str, Any]) -> dict[str, Any]:
        """A bad prompt has its cause in `error`, and the others go on."""
        conversations = ([{"role": "user", "content": prompt}] for prompt in rows["prompt"])
        by_row = dict(self.runner.as_completed(zip(count(), conversations, repeat(self.params))))
        results = [by_row[row] for row in sorted(by_row)]
        return rows | {
            "answer": [result.content or "" for result in results],
            "finish_reason": [result.finish_reason for result in results],
            "error": [result.error or "" for result in results],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", help="a YAML file, a model folder or a hub id")
    parser.add_argument("input", help="a JSONL file")
    parser.add_argument("output", help="a new folder for the results")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--gpus", type=int, default=1, help="of each worker: its tensor_parallel, or 0 on CPUs")
    parser.add_argument("--max-new-tokens", type=int, default=512)
    given = parser.parse_args()

    answers = ray.data.read_json(given.input, file_extensions=None).map_batches(
        Answerer,
        fn_constructor_args=(given.config, SamplingParams(max_new_tokens=given.max_new_tokens)),
        batch_size=ROWS_AT_ONCE,
        compute=ray.data.ActorPoolStrategy(size=given.workers),
        num_gpus=given.gpus,
    )
    answers.write_json(given.output, mode="error", force_ascii=False)


if __name__ == "__main__":
    main()
