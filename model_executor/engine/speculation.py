"""The step loop with drafts. It still runs a step ahead.

The scheduler knows nothing of drafts: it gives a decoding request one row, as if the last step had accepted none. Once
that step's tokens have been collected, the request and its chunk move past those that it has accepted.
"""

from __future__ import annotations

from weakref import WeakSet

from model_executor.cache.prefixes import ANSWER_SAVES
from model_executor.core.batch import StepOutputs
from model_executor.core.params import Sampling
from model_executor.core.request import Chunk, Request
from model_executor.core.token_rules import TokenRules
from model_executor.engine.draft_counts import AdaptiveCounts, DraftCounts
from model_executor.engine.loop import Engine
from model_executor.engine.scheduler import Scheduler
from model_executor.kernels.sampling import FAILED
from model_executor.worker.draft_costs import DraftCosts
from model_executor.worker.pooling import PooledRows
from model_executor.worker.sampler import Draw, is_drawn_apart
from model_executor.worker.speculating import SpeculatingWorker
from model_executor.worker.verifier import Outcome, Verdict


class SpeculatingEngine(Engine):
    worker: SpeculatingWorker

    def __init__(self, worker: SpeculatingWorker, scheduler: Scheduler, costs: DraftCosts | None) -> None:
        """Given `costs`, the number of drafts is chosen for each step."""
        super().__init__(worker, scheduler)
        most = worker.most_sequences
        self.counts = DraftCounts(most) if costs is None else AdaptiveCounts(most, costs)
        self._wanted = 0  # drafts for the next step. It is chosen early, since a resting drafter must first wake up.
        self._drafts = 0  # of the step that was launched last
        self._moved = False  # whether requests have moved past the chunks of that step
        self._overflowed: WeakSet[Request] = WeakSet()  # No step with one of these has drafts.
        self._saves_states = scheduler.prefixes.enabled and bool(self.cache.states)
        #: Draws in place of a request that has ended, or started again, since its step was launched.
        self._stand_in = Request(
            token_ids=[0], prompt_length=1, max_length=1, finish_reason="abort",
            sampling=Sampling(temperature=0), rules=TokenRules(Sampling(), 1, frozenset()),
        )  # fmt: skip

    def _forward(self, chunks: list[Chunk[Request]]) -> StepOutputs:
        self._drafts = self._wanted if self._wanted and self._may_draft(chunks) and self._reserve(chunks) else 0
        if self._drafts:
            return self.worker.forward_with_drafts(chunks, self._drafts)
        return self.worker.forward_plainly(chunks)

    def _may_draft(self, chunks: list[Chunk[Request]]) -> bool:
        if len(chunks) > self.worker.most_sequences[self._wanted] or not all(map(_decodes, chunks)):
            return False
        if self._overflowed and any(chunk.sequence in self._overflowed for chunk in chunks):
            return False
        return any(_limit(chunk.sequence) for chunk in chunks) and not self.worker.shares_prefix(chunks)

    def _reserve(self, chunks: list[Chunk[Request]]) -> bool:
        """Pages for the case that all drafts are right, and for the row after them. Nobody is preempted for those."""
        for chunk in chunks:
            request = chunk.sequence
            unseen = 0 if request.pending_row is None else self._drafts
            end = chunk.end + unseen + self._wanted + 1
            if end > self.worker.max_length or (end > request.reach and not self.cache.grow(request, chunk.start, end)):
                return False
        return True

    def _emit(self, chunks: list[Chunk[Request]], outputs: StepOutputs) -> tuple[PooledRows | None, Draw | None]:
        for chunk in chunks if self._moved else ():
            if chunk.sequence in self._overflowed and chunk.sequence not in self.scheduler.running:
                chunk.sequence = self._stand_in
            elif chunk.sequence.computed > chunk.end:
                chunk.start, chunk.end = chunk.sequence.computed - 1, chunk.sequence.computed
        self._moved = False
        pooled, draw = (None, self._verify(chunks, outputs)) if self._drafts else super()._emit(chunks, outputs)
        if draw is not None:
            self.worker.keep_accepted(draw)
        has_prompts = chunks[-1].end - chunks[-1].start > 1
        if has_prompts:
            self.counts.put_off()
        self._wanted = self.counts.choose(0 if draw is None else len(draw.requests))
        self.worker.finish(chunks, draw, resting=not (self._wanted or has_prompts))
        return pooled, draw

    def _verify(self, chunks: list[Chunk[Request]], outputs: StepOutputs) -> Verdict:
        requests, limits = [], []
        for row, chunk in enumerate(chunks):
            request = chunk.sequence
            if request.finish_reason is not None:
                request = self._stand_in
            elif request.readers:
                self._read(chunk, outputs, row * (self._drafts + 1) + 1)
            request.pending_row = row
            limit = _limit(request)
            if self._saves_states:  # A step must end where the states are saved, and the host must know that it will.
                limit = min(limit, max(-chunk.end % ANSWER_SAVES - 1, 0))
            requests.append(request)
            limits.append(limit)
        return self.worker.verify(outputs.hidden, requests, limits)

    def _take_tokens(self, draw: Draw) -> None:
        if not isinstance(draw, Verdict):
            return super()._take_tokens(draw)
        self._moved = True
        outcomes = list(draw.outcomes())
        self.counts.observe(draw.drawn.shape[1] - 1, [len(outcome.tokens) - 1 for outcome in outcomes])
        for outcome in outcomes:
            outcome.request.pending_row = None
            if outcome.request.finish_reason is None:
                self._take(outcome, draw)

    def _take(self, outcome: Outcome, verdict: Verdict) -> None:
        request, accepted = outcome.request, len(outcome.tokens) - 1
        request.drafted_tokens += outcome.drafted
        for index, token in enumerate(outcome.tokens):
            if request in verdict.errors or (token == FAILED and not _may_start_again(request)):
                return self._fail_draw(request, verdict)
            if token == FAILED:
                return self._start_again(request)
            if index < accepted:
                request.accepted_tokens += 1
            elif accepted:
                self._move_on(request, accepted)
            request.logprobs += outcome.logprobs[index : index + 1]
            self._append(request, token)
            if request.finish_reason is not None:
                return

    def _start_again(self, request: Request) -> None:
        """A NaN in a draft's row spreads to the rows before it. Only a step without drafts shows whose it was."""
        scheduler, was_paused = self.scheduler, request in self.scheduler.paused
        self._overflowed.add(request)
        self.cache.forget_states(request.last_answer_save)
        scheduler.remove(request, tainted=True)
        scheduler.pause(request)
        if not was_paused:
            scheduler.resume(request)
        self.worker.sampler.release(request)

    def _move_on(self, request: Request, accepted: int) -> None:
        """Past drafts that are now among its tokens. Only then may their pages enter the prefix cache."""
        self.worker.sampler.note_accepted(request, accepted)
        if request in self.scheduler.running:
            request.computed += accepted
            end = len(request.token_ids)
            self.scheduler.prefixes.settle([Chunk(request, end - accepted, end)], ())


def _decodes(chunk: Chunk[Request]) -> bool:
    request = chunk.sequence
    return request.prompt_length <= chunk.start == request.known - 1


def _reads_answer(request: Request) -> bool:
    return any(reader.end > request.prompt_length for reader in request.readers)


def _may_start_again(request: Request) -> bool:
    """After a failed draw. A reader would keep the row that it has taken."""
    return request.refusal is None and not _reads_answer(request)


def _limit(request: Request) -> int:
    """The most drafts that it may accept. None where the host must see each token before the next is drawn."""
    assert request.rules is not None
    if is_drawn_apart(request) or _reads_answer(request):
        return 0
    return max(request.max_length - len(request.token_ids) - 1 - bool(request.rules.forced_last), 0)
