"""symmem.start(), and the layouts that every call takes."""

import gc
import itertools
import threading
import time
import weakref

import numpy as np
import pytest
import symmem
import symmem.torch as symm_mem
import torch
from ranks import assert_equal, raises, ranks


def group_of(world):
    return symm_mem.get_group(world.name, world.device)


def test_collectives_take_their_turn_in_the_order_of_starting(world):
    group, values = group_of(world), world.full(5, world.rank + 1)
    gathered = world.full(10, 0)

    def both():
        symmem.all_reduce(group, values)
        symmem.all_gather(group, values, gathered)

    requests = [symmem.start(both), symmem.start(symmem.all_reduce, group, gathered, op="product")]
    for request in reversed(requests):
        request.wait()
    assert_equal(gathered, world.full(10, 9))
    requests[0].wait("20s")
    assert requests[0].test() and not requests[0].cancel()


@ranks(3)
def test_a_batch_of_messages_goes_round_a_ring_and_to_oneself(world):
    group, inputs = group_of(world), world.inputs(2, 300_000)
    received = torch.zeros_like(inputs[0]).t().contiguous().t()

    def batch():
        symmem.send(group, inputs[world.rank, 0], world.next, tag=7)
        symmem.send(group, inputs[world.rank, 1], world.rank)
        symmem.receive(group, received[1], world.rank)
        symmem.receive(group, received[0], world.previous, tag=7)

    request = symmem.start(batch)
    request.wait()
    assert request.source == world.rank
    assert_equal(received, torch.stack([inputs[world.previous, 0], inputs[world.rank, 1]]))


@ranks(3, devices="cpu")
def test_a_receive_from_any_rank_gives_the_sender(world):
    group, value = group_of(world), np.array([world.rank])
    if world.rank != 0:
        symmem.send(group, value, 0, tag=world.rank)
        return
    for tag in (2, 1):
        assert symmem.receive(group, value, None, tag=tag) == value[0] == tag


@ranks(2, devices="cpu")
def test_a_receive_can_expire_and_be_cancelled(world):
    group = group_of(world)
    request = symmem.start(symmem.receive, group, np.zeros(1), world.next)
    with raises("timeout", f"rank {world.next}"):
        request.wait("20ms")
    assert not request.test() and request.cancel()
    with raises("aborted", "cancelled"):
        request.wait()
    symmem.barrier(group)


@ranks(2, devices="cpu")
def test_a_dropped_request_keeps_its_arrays_until_it_ends(world):
    group, target = group_of(world), np.zeros(6)
    if world.rank == 0:
        view = target[::2]
        is_alive, ended = weakref.ref(view), threading.Event()
        symmem.start(symmem.receive, group, view, 1).on_completion(ended.set)
        del view
        gc.collect()
        assert is_alive() is not None
    world.meet()
    if world.rank == 1:
        symmem.send(group, np.arange(1.0, 4.0), 0)
        return
    assert ended.wait(60) and target.tolist() == [1, 0, 2, 0, 3, 0]
    while is_alive() is not None:
        time.sleep(0.001)


@ranks(2, devices="cpu")
def test_calls_that_an_exception_drops_are_never_paired_with_the_next(world):
    group, values = group_of(world), world.full(4, 1)

    def interrupted():
        symmem.all_reduce(group, values)
        raise KeyError

    if world.rank == 0:
        with pytest.raises(KeyError):
            symmem.start(interrupted)
    with raises("mismatch", "rejected"):
        symmem.all_reduce(group, values)


@ranks(2, devices="cpu")
def test_a_request_keeps_the_memory_that_a_tensor_had(world):
    group, values = group_of(world), world.full(1 << 22, 1)
    if world.rank == 1:
        world.meet()
    request = symmem.start(symmem.all_reduce, group, values)
    if world.rank == 0:
        values.data = torch.zeros(1)
        world.meet()
    request.wait()
    assert values[0] == 2 * world.rank


def test_what_cannot_be_one_request_is_refused(world):
    group, values = group_of(world), world.full(4, 1)
    for message, function in [
        ("made no call", lambda: None),
        ("cannot be nested", lambda: symmem.start(symmem.barrier, group)),
        ("only collectives and messages", lambda: symmem.copy(group, values, values.clone())),
        ("start the others apart", lambda: (symmem.barrier(group), symmem.send(group, values, 0))),
    ]:
        with pytest.raises(ValueError, match=message):
            symmem.start(function)
    symmem.start(symmem.all_reduce, group, values).wait()
    assert_equal(values, world.full(4, 2))


LAYOUTS = [
    torch.clone,
    lambda values: values.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    lambda values: torch.stack([values, values], -1)[..., 1],
    lambda values: torch.cat([values, values], 1)[:, : values.shape[1]],
    lambda values: torch._neg_view(-values),
    lambda values: list(values.clone()),
]


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.complex128])
def test_each_rank_may_lay_its_tensors_out_in_its_own_way(world, dtype):
    group, inputs = group_of(world), world.inputs(2, 3, 5, dtype=dtype)
    for turn, (read, write) in enumerate(itertools.product(range(len(LAYOUTS)), repeat=2)):
        source = LAYOUTS[(read + world.rank) % len(LAYOUTS)](inputs[world.rank])
        target = LAYOUTS[write](torch.zeros_like(inputs[0]))
        if turn % 2 == world.rank:
            symmem.start(symmem.all_reduce, group, source, target).wait()
        else:
            symmem.all_reduce(group, source, target)
        assert_equal(torch.stack(list(target)), inputs[0] + inputs[1])


@ranks(2, devices="cpu")
def test_numpys_strides_may_be_negative(world):
    values = np.arange(12.0).reshape(3, 4)
    symmem.all_reduce(group_of(world), values[::-1, ::-2] if world.rank else values[:, ::2])
    assert values.tolist()[1] == ([11, 5, 11, 7], [4, 11, 6, 11])[world.rank]


def test_a_staged_tensor_keeps_its_version_whatever_the_mode(world):
    group = group_of(world)
    leaf = torch.ones(3, 2, dtype=torch.float16, device=world.device).t().requires_grad_()
    with torch.inference_mode():
        inferred = torch.ones(3, 2, dtype=torch.float16, device=world.device).t()
    with torch.autocast(world.device.type, torch.bfloat16):
        symmem.all_reduce(group, [leaf, inferred])
    assert leaf._version == 0 and leaf.sum() == inferred.sum() == 12


def test_a_sparse_tensor_is_refused_by_that_name(world):
    with pytest.raises(ValueError, match="is sparse"):
        symmem.all_reduce(group_of(world), world.full(2, 1).to_sparse())
