import pytest
import torch

from model_executor.kernels.adapted_experts import in_expert_order
from model_executor.kernels.low_rank import Factors, Updates, add_low_rank
from model_executor.kernels.routing import Gate, Rule, route


def updates_of(on, matrices, inputs, outputs, slots):
    """Of two ranks. Some leave out the first matrix of a stack, and the last slot is empty."""
    updates = Updates(matrices, inputs, torch.device(on.device))
    for slot in range(1, slots):
        rank, first = 16 * (1 + slot % 2), slot % 2 if matrices > 1 else 0
        factors = (on.randn(matrices - first, rank, size, scale=0.1) for size in (inputs, outputs))
        updates.put(slot, Factors(*factors, first))
    return updates


@pytest.mark.parametrize(
    ("rows", "matrices", "inputs", "slots", "kind"),
    [
        (3, 1, 72, 3, "rows"),
        pytest.param(19, 1, 600, 12, "rows", marks=pytest.mark.slow),
        (1, 1, 50, 2, "tokens"),
        pytest.param(21, 3, 72, 4, "scattered", marks=pytest.mark.slow),
        pytest.param(530, 1, 72, 4, "rows", marks=pytest.mark.slow),
    ],
)
def test_each_row_gains_its_own_update(on, rows, matrices, inputs, slots, kind):
    updates = updates_of(on, matrices, inputs, 136, slots)
    keys = on.ints((torch.arange(rows) * 7 + 1) % ((slots + 1) * matrices))
    x = on.ints(torch.randint(inputs, (rows,))) if kind == "tokens" else on.randn(rows, inputs)
    if kind != "tokens":
        x[keys < matrices] = torch.nan  # as padding may be
    places = on.ints(torch.randperm(rows)) if kind == "scattered" else None
    before = on.randn(rows, 136, scale=0.1)
    ours, expected = before.clone(), before.clone()
    add_low_rank.triton(x, ours, keys, updates, places)
    add_low_rank.reference(x, expected, keys, updates, places)
    on.assert_close(ours, expected)
    assert not expected.equal(before)


def test_visits_are_listed_in_expert_order(on):
    routes = route.reference(on.randn(13, 16), [Gate(on.randn(5, 16).float(), None)], None, Rule(2, 1, None))
    slots = on.ints(torch.randint(4, (13,)))
    some = routes.of_experts(on.ints([1, 2, 5]))
    assert in_expert_order.triton(slots, some).equal(in_expert_order.reference(slots, some))
