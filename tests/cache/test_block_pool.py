"""Blocks: who holds them, when they are copied, and when they are given back."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvsift
from kvsift.cache.block_pool import BLOCK_SIZE, BlockPool, Blocks, OutOfMemoryError
from kvsift.cache.slots import SlotFormat
from kvsift.integrations.transformers.cache import state_of
from support.models import assert_equal, generate, tiny, tokens, using

FORMAT = SlotFormat(torch.device("cpu"), torch.float32, 4, 4)
HEADS = 3 * 2


def pool_of(cache):
    (pool,) = state_of(cache).engine.manager.pools.values()
    return pool


@given(st.lists(st.tuples(st.sampled_from("asd"), st.integers(1, 9)), max_size=40), st.booleans())
def test_no_held_block_is_given_out_again_or_moved(actions, preallocates):
    pool, held = BlockPool(FORMAT), []
    if preallocates:
        pool.preallocate(20)
    for action, number in actions:
        if action == "a":
            blocks = pool.allocate(number)
            assert not any(np.isin(blocks.ids, other.ids).any() for other, _ in held)
            held.append((blocks, pool.addresses(blocks.ids)))
        elif held and action == "s":
            blocks, addresses = held[number % len(held)]
            held.append((Blocks(pool, blocks.ids[::2]), addresses[::2]))
        elif held:
            del held[number % len(held)]
        blocks = None
        assert pool.used == len({block for other, _ in held for block in other.ids.tolist()})
        assert all((pool.addresses(other.ids) == addresses).all() for other, addresses in held)
    held.clear()
    assert (pool.used, pool.capacity) == (0, 20 * preallocates)


def test_a_fork_shares_its_blocks_and_copies_only_the_one_that_it_writes(model):
    with kvsift.sift(model, "trail", budget=64) as cache:
        history = generate(model, tokens(300), cache, new=6)[0]
        pool, alone = pool_of(cache), pool_of(cache).used
        fork = cache.fork()
        assert pool.used == alone
        model(tokens(1, 1), **using(fork))
        assert pool.used == alone + HEADS
        ours = model(history[:, -1:], **using(cache)).logits
    with kvsift.sift(model, "trail", budget=64) as cache:
        assert_equal(ours[:, 0], generate(model, tokens(300), cache, new=7)[1][:, -1])


def test_a_full_pool_says_so_and_leaves_every_sequence_intact(model):
    with kvsift.sift(model, "snapkv", budget=64) as cache:
        model(tokens(300), **using(cache))
        expected = model(tokens(1), **using(cache.fork())).logits
        pool, other = pool_of(cache), cache.fork()
        used = pool.used
        pool.limit = used + HEADS * 64 // BLOCK_SIZE - 1
        for more in (tokens(200, 1), tokens(1)):
            with pytest.raises(OutOfMemoryError, match=r"KV cache is full.*intact"):
                model(more, **using(other))
        gc.collect()
        assert pool.used == used
        pool.limit += 1
        assert_equal(model(tokens(1), **using(other)).logits, expected)


def test_memory_is_given_back_with_no_garbage_collection():
    model = tiny("llama")
    with kvsift.sift(model, budget=64, hold=True) as cache:
        generate(model, tokens(300), cache, new=100)
    assert pool_of(cache).capacity <= HEADS * (64 // BLOCK_SIZE + 2)
    cache.reset()
    assert pool_of(cache).capacity == 0
    alive = weakref.ref(model)
    del model, cache
    gc.collect()
    assert alive() is None
