"""What a check finds at each place, and the comparisons that decide it."""

from dataclasses import dataclass

from torch import Tensor

#: Of a row's norm. Two float32 implementations differ by about 1e-6, and by 1e-4 after many trained layers.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Finding:
    place: str  # such as "pixels", "layer 2 attention" or "warm-up"
    passed: bool
    detail: str
    maybe_tie: bool = False  # a single token chose other experts, which rounding can cause

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'FAILED':<8}{self.place:<25} {self.detail}"


class CheckFailed(AssertionError):
    """`findings` is all that was checked. The last one failed, at `place`."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(findings)
        self.findings, self.place = findings, findings[-1].place

    def __str__(self) -> str:
        return f"The check first fails at {self.place}: {self.findings[-1].detail}"


def compare(place: str, ours: Tensor, theirs: Tensor) -> Finding:
    """Two tensors [rows, width]. Floats are judged by their worst row, and integers must be equal."""
    if ours.shape != theirs.shape:
        return Finding(place, False, f"the shape is {list(ours.shape)}, but {list(theirs.shape)} in transformers")
    if not ours.is_floating_point():
        rows = (ours != theirs).any(1).nonzero().flatten().tolist()
        if not rows:
            return Finding(place, True, "equal")
        first = f"token {rows[0]} has {ours[rows[0]].tolist()}, but {theirs[rows[0]].tolist()} in transformers"
        tie = len(rows) == 1 and place.endswith("expert choices")
        return Finding(place, False, f"{len(rows)} of {len(ours)} tokens differ; {first}", tie)
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-12)
    detail = f"relative error {errors.max():.1e}"
    if rows := (~(errors <= TOLERANCE)).nonzero().flatten().tolist():  # so written that NaN fails
        detail += f", above {TOLERANCE:.0e} in {len(rows)} of {len(ours)} rows, first in row {rows[0]}"
    return Finding(place, not rows, detail)
