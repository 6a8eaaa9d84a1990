"""Reinforcement learning on one device, with transformers as the trainer and a runner as the sampler.

The reward is the share of an answer's characters that are digits, so the model learns to answer in numbers. Each
answer is judged against the others to the same prompt, as in GRPO.

    python examples/reinforce.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from model_executor import Runner, SamplingParams
from model_executor.core.results import Result

PROMPTS = ["The year was", "My favourite thing is", "Count with me:", "It costs"]
ANSWERS = 8  # to each prompt
# The gradient is right only for draws from the model's own distribution, whatever the checkpoint's defaults are.
UNTRUNCATED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class Report(NamedTuple):
    reward: float  # the mean
    mismatch: float  # the largest difference between the sampler's logprobs and the trainer's


def reward(result: Result) -> float:
    text = result.text or ""
    return sum(character.isdigit() for character in text) / max(len(text), 1)


def sample(runner: Runner, step: int) -> list[Result]:
    prompts = [prompt for prompt in PROMPTS for _ in range(ANSWERS)]
    seeds = range(step * len(prompts), (step + 1) * len(prompts))
    params = [SamplingParams(**UNTRUNCATED, max_new_tokens=8, logprobs=0, seed=seed) for seed in seeds]
    return runner.generate(prompts, params)


def trainer_logprobs(model: Any, results: list[Result]) -> list[Tensor]:
    """Of each answer's tokens. The padding comes last, so no token attends to it."""
    sequences = [torch.tensor(result.prompt_token_ids + result.token_ids) for result in results]
    ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True).to(model.device)
    logprobs = model(ids[:, :-1]).logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return [
        row[len(result.prompt_token_ids) - 1 : len(sequence) - 1]
        for row, result, sequence in zip(logprobs, results, sequences, strict=True)
    ]


def learn(model: Any, optimizer: torch.optim.Optimizer, results: list[Result]) -> Report:
    rewards = torch.tensor([reward(result) for result in results]).view(len(PROMPTS), ANSWERS)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    logprobs = trainer_logprobs(model, results)
    loss = -(advantages.flatten().to(model.device) * torch.stack([each.mean() for each in logprobs])).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    sampled = [row[token] for result in results for row, token in zip(result.logprobs, result.token_ids, strict=True)]
    mismatch = (torch.cat(logprobs).detach().cpu() - torch.tensor(sampled)).abs().max()
    return Report(rewards.mean().item(), mismatch.item())


def train(name: str, steps: int, learning_rate: float, device: str) -> Iterator[Report]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    # A small KV cache leaves room for the trainer's weights and its optimiser, which stay on the device.
    limits = {"max_model_len": 256, "max_num_seqs": 32, "kv_cache_tokens": 4096}
    with Runner(name, device=device, dtype="float32", warmup=False, **limits) as runner:
        for step in range(steps):
            results = sample(runner, step)
            runner.sleep()  # Its memory now serves the backward pass.
            report = learn(model, optimizer, results)
            runner.wake()
            runner.update_weights(model.state_dict())
            yield report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    given = parser.parse_args()
    for step, report in enumerate(train(given.model, given.steps, given.learning_rate, given.device)):
        print(f"step {step}: reward {report.reward:.3f}, logprobs within {report.mismatch:.1e} of the trainer's")


if __name__ == "__main__":
    main()
