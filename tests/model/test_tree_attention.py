"""Each layout of attention against one dense mask over the whole tree."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from verigrad.model.fast.causal_batches import CausalBatches
from verigrad.model.fast.kv_cache import GatheredRows, SlotCache
from verigrad.model.fast.masked_blocks import MaskedBlocks
from verigrad.model.fast.prefix_tree import Chain, PrefixTree

CPU = torch.device("cpu")
LAYOUTS = {"masked blocks": MaskedBlocks, "causal batches": lambda chains: CausalBatches(chains, CPU)}
# On a CPU, torch has no kernel for a causal row with more keys than queries, and says so.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def states_for(queries, keys):
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 4, queries, 8), (1, 2, keys, 8), (1, 2, keys, 8)]
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


def densely(states, seen):
    """`seen` has the keys of each query."""
    mask = torch.zeros(len(seen), states[1].shape[2], dtype=torch.bool)
    for row, keys in enumerate(seen):
        mask[row, keys] = True
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*states, attn_mask=mask, scale=0.3, enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    answers=st.lists(
        st.tuples(st.sampled_from([0, 3, 70, 200]), st.sampled_from([1, 9, 130, 700])), min_size=1, max_size=5
    ),
    window=st.sampled_from([None, 1, 5, 100]),
    skipped=st.sampled_from([0, 0.4]),
)
def test_a_layout_gives_the_dense_result_and_gradient(layout, answers, window, skipped):
    rng, tree, seen = random.Random(0), PrefixTree(), {}
    for prompt, length in answers:
        path = tree.add([*range(prompt), *rng.choices((-1, -2), k=length)])
        seen |= {node: path[max(0, end - (window or end)) : end] for end, node in enumerate(path, 1)}
    # The nodes before `start` are in a cache.
    start = int(skipped * len(tree))
    states = states_for(len(tree) - start, len(tree))
    ours = LAYOUTS[layout](tree.chains(start, len(tree)))
    found, expected = ours.attend(*states, window, 0.3), densely(states, [seen[n] for n in range(start, len(tree))])
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each.sin().sum(), states) for each in (found, expected))
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(ours.attend(*(each.detach() for each in states), window, 0.3), expected)


def test_answers_that_share_few_keys_attend_in_small_blocks():
    paths = [[*range(40 * (row // 7), 40 * (row // 7 + 1)), *range(200 + row, 2300, 35)] for row in range(35)]
    blocks = MaskedBlocks([Chain(np.array(path), 1) for path in paths]).blocks(None, 2, torch.float32)
    assert [block.queries for block in blocks] == [8, 8, 8, 8, 3]


def test_the_masks_of_long_answers_take_room_in_step_with_their_length():
    def room(length):
        tree = PrefixTree()
        for answer in (1, 2):
            tree.add([0] * 50 + [answer] * length)
        blocks = MaskedBlocks(tree.chains(0, len(tree))).blocks(None, 2, torch.float32)
        storages = (block.mask.untyped_storage() for block in blocks)
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    assert room(4000) < 12 * room(400)


@pytest.mark.parametrize("window", [None, 1, 70])
def test_decoded_rows_of_any_lengths_give_the_dense_result(window):
    rng = random.Random(0)
    table = torch.tensor([rng.sample(range(9000), 7000) for _ in range(6)])
    lines, lengths = [4, 0, 5, 2, 3], [1, 7000, 64, 65, 300]
    states = states_for(len(lines), 9000)
    seen = [table[line, :length][-(window or length) :] for line, length in zip(lines, lengths, strict=True)]
    torch.testing.assert_close(GatheredRows(table, lines, lengths).attend(*states, window, 0.3), densely(states, seen))


def test_a_slot_comes_free_when_the_last_row_that_has_it_finishes():
    cache = SlotCache(CPU, usual_size=100)
    prompt = cache.take(3)
    cache.begin([0, 1])
    cache.append({0: np.array(prompt), 1: np.array(prompt)})
    first, second = cache.take(2)
    cache.extend({0: first, 1: second})
    cache.drop([0])
    assert len(cache) == 4
    assert cache.take(1) == [first]
    cache.drop([1])
    assert sorted(cache.take(4)) == sorted([*prompt, second])
