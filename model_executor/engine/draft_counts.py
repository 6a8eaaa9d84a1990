"""How many drafts the next step gets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from model_executor.worker.draft_costs import DraftCosts

_WORTHWHILE = 1.03  # times the speed of plain decoding
_HALF_LIFE = 32  # steps, of what has been seen
_TRIAL_SHARE = 0.01  # of the time, which may be lost in finding out whether drafts have become right
_LEAST_TRIAL_COST = 0.1  # steps. A measured cost that is lower may be noise.
_MOST_CREDIT, _MOST_DEBT = 1.0, 8.0  # steps


class DraftCounts:
    """As many as the settings say."""

    def __init__(self, most_sequences: Mapping[int, int]) -> None:
        """For each number of drafts that a step may have, the most sequences that it then takes."""
        self._most_sequences = most_sequences

    def choose(self, sequences: int) -> int:
        return max(self._most_sequences)

    def observe(self, drafts: int, accepted: Sequence[int]) -> None:
        """Each sequence of a step with so many drafts has accepted that many."""

    def put_off(self) -> None:
        """The drafts that were chosen last have had to make way for a prompt."""


class AdaptiveCounts(DraftCounts):
    """The number that promises the most tokens a second. While that is none, it tries a few now and then.

    Drafts are paid from a credit, which grows slowly by itself, and by each accepted one. So a trial that goes well
    pays for the next, and a promise that no longer holds runs into debt.
    """

    def __init__(self, most_sequences: Mapping[int, int], costs: DraftCosts) -> None:
        super().__init__(most_sequences)
        self._ratios = [
            {drafts: costs.ratio(drafts, count) for drafts, most in most_sequences.items() if count <= most}
            for count in range(1, max(most_sequences.values()) + 1)
        ]
        depth = max(most_sequences)
        self._tried, self._right = [0.0] * depth, [0.0] * depth  # each draft, where those before it were right
        self._tokens = [1.0] * (depth + 1)  # that a sequence is expected to get from so many drafts
        self._steps = 0  # since the last observation
        self._credit = _MOST_CREDIT
        self._advance = 0.0  # what the last choice gets back if it is put off

    def put_off(self) -> None:
        self._credit += self._advance
        self._advance = 0.0

    def choose(self, sequences: int) -> int:
        self._steps += 1
        self._advance = 0.0
        self._credit = min(self._credit + _TRIAL_SHARE, _MOST_CREDIT)
        if not 0 < sequences <= len(self._ratios):
            return 0
        ratios = self._ratios[sequences - 1]
        speed, best = max((self._tokens[drafts] / ratio, drafts) for drafts, ratio in ratios.items())
        if speed >= _WORTHWHILE and self._credit > -_MOST_DEBT:
            self._advance = ratios[best] - 1
            self._credit -= self._advance
            return best
        hopeful = [drafts for drafts, ratio in ratios.items() if self._credit > 0 and drafts + 1 > ratio * _WORTHWHILE]
        if not hopeful:
            return 0
        self._advance = max(ratios[hopeful[0]] - 1 - _LEAST_TRIAL_COST, 0)  # The drafter is woken in any case.
        self._credit -= self._advance + _LEAST_TRIAL_COST
        return hopeful[0]

    def observe(self, drafts: int, accepted: Sequence[int]) -> None:
        self._credit += sum(accepted) / len(accepted)
        kept = 0.5 ** (self._steps / _HALF_LIFE)
        self._steps = 0
        rate, reached = 0.0, 1.0
        for depth in range(len(self._tried)):
            self._tried[depth] *= kept
            self._right[depth] *= kept
            if depth < drafts:
                self._tried[depth] += sum(count >= depth for count in accepted)
                self._right[depth] += sum(count > depth for count in accepted)
            # A draft that has hardly been tried is taken to do as well as the one before it.
            rate = (self._right[depth] + rate) / (self._tried[depth] + 1)
            reached *= rate
            self._tokens[depth + 1] = self._tokens[depth] + reached
