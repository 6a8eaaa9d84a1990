"""A speech model's decoding loop, in the style of CosyVoice, on a session.

The speech model owns its embeddings, its head and its sampler. It borrows only the backbone, which turns input rows
into hidden states. The speech layers here are random, so the tokens mean nothing.

    python examples/speech_loop.py configs/shapes/qwen2-0.5b.yaml
"""

import sys

import torch
from torch import Tensor, nn

from model_executor import Runner

SPEECH_TOKENS = 6561
END, FILL = SPEECH_TOKENS, SPEECH_TOKENS + 1  # FILL makes no sound: the last row is fed again.


class SpeechModel(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(SPEECH_TOKENS, hidden_size)
        self.head = nn.Linear(hidden_size, SPEECH_TOKENS + 2)

    def sample(self, hidden: Tensor) -> int:
        top = self.head(hidden).float().topk(25)
        return int(top.indices[torch.multinomial(top.values.softmax(-1), 1)])


@torch.no_grad()
def speak(runner: Runner, speech: SpeechModel, prefix: Tensor, max_steps: int) -> list[int]:
    """Speech tokens for `prefix` [rows, hidden], which holds the text and the voice to imitate."""
    tokens, rows = [], prefix
    with runner.session() as session:
        for _ in range(max_steps):
            token = speech.sample(session.step(embeds=rows)[-1])
            if token == END:
                break
            if token != FILL:
                tokens.append(token)
            rows = rows[-1:] if token == FILL else speech.embedding.weight[token][None]
    return tokens


def main(config: str) -> None:
    torch.manual_seed(0)
    with Runner.from_yaml(config, runner="pooling") as runner:  # The text head is not needed, so it is not built.
        with runner.session() as probe:
            like = probe.step(token_ids=[0])  # Rows go in with the width, dtype and device that they come out with.
        speech = SpeechModel(like.shape[1]).to(like)
        print(speak(runner, speech, torch.randn(107, like.shape[1]).to(like), max_steps=50))


if __name__ == "__main__":
    main(sys.argv[1])
