"""The fused norms around a layer's MLPs against their twins."""

import pytest

from model_executor.kernels.sandwich import ExpertInputs, ExpertOutput, after_mlps, before_mlps


@pytest.mark.parametrize("experts", [False, True])
def test_the_norms_before_and_after(on, experts):
    x, sparse, ours = on.randn(3, 5, 88, scale=3)
    weights, theirs = on.randn(4, 88), ours.clone()
    arguments = weights[0], weights[1], ExpertInputs(*weights[2:]) if experts else None, 1e-6
    outs = before_mlps.triton(x, ours, *arguments), before_mlps.reference(x, theirs, *arguments)
    for pair in [*zip(*outs, strict=True), (ours, theirs)]:
        on.assert_close(*pair)
    arguments = weights[0], on.randn(1), ExpertOutput(sparse, *weights[2:]) if experts else None, 1e-6
    on.assert_close(after_mlps.triton(x, ours, *arguments), after_mlps.reference(x, theirs, *arguments))
    on.assert_close(ours, theirs)
