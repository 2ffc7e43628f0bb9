"""What serving engines need: any dimension, uneven shards, their own groups, and failures."""

import queue
from datetime import timedelta

import pytest
import symmem
import symmem.torch as symm_mem
import torch
import torch.distributed as dist
from ranks import assert_equal, fresh, ops, raises, rank_order_sum, ranks
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group

pytestmark = ranks(3)


def layouts(tensor):
    """The native kernel takes the first, and Python the second."""
    return tensor.contiguous(), tensor.mT.contiguous().mT


def test_even_shards_go_along_any_dimension(world):
    for shape in [(3, 6, 9), (1, 3, 3), (3, 0, 3), (3, 33, 1023)]:
        inputs = world.inputs(*shape, dtype=torch.bfloat16)
        for own in layouts(inputs[world.rank]):
            for dim in range(-3, 3):
                assert_equal(ops.all_gather(own, dim, world.name), torch.cat([*inputs], dim))
                if shape[dim] % 3 == 0:
                    expected = rank_order_sum(inputs).tensor_split(3, dim)[world.rank]
                    assert_equal(ops.reduce_scatter(own, dim, "sum", world.name), expected)
    most = ops.reduce_scatter(inputs[world.rank], 1, "max", world.name)
    assert_equal(most, inputs.amax(0).chunk(3, 1)[world.rank])


@pytest.mark.parametrize("sizes", [[1, 0, 6], [2, 2, 2], [0, 0, 0], [3000, 1, 2999]])
def test_uneven_shards_go_along_any_dimension(world, sizes):
    for dim in range(-1, 3):
        shape = [5, 4, 7]
        shape[dim] = sum(sizes)
        inputs = world.inputs(*shape, dtype=torch.bfloat16)
        for own in layouts(inputs[0].split(sizes, dim)[world.rank]):
            assert_equal(ops.all_gather_v(own, sizes, dim, world.name), inputs[0])
        expected = rank_order_sum(inputs).split(sizes, dim)[world.rank]
        for own in layouts(inputs[world.rank]):
            assert_equal(ops.reduce_scatter_v(own, sizes, dim, "sum", world.name), expected)


def test_bad_shards_on_all_ranks_leave_the_group_usable(world):
    x, g = world.inputs(4, 2)[0], world.name
    group = symm_mem.get_group(g, world.device)
    for problem, call in {
        "no dimension 2": lambda: ops.all_gather(x, 2, g),
        "use reduce_scatter_v": lambda: ops.reduce_scatter(x, 0, "sum", g),
        "each of the 3 ranks": lambda: ops.all_gather_v(x, [4, 4], 0, g),
        "but its size is": lambda: ops.all_gather_v(x, [1, 2, 3], 0, g),
        "add up to 6": lambda: ops.reduce_scatter_v(x, [1, 2, 3], 0, "sum", g),
        "give a length": lambda: ops.reduce_scatter_v(x, [5, -1, 0], 0, "sum", g),
        "there are 2 counts": lambda: symmem.all_gather_v(group, x, x + 1, [1, 2]),
        "overflow": lambda: symmem.reduce_scatter_v(group, x, x + 1, [2**63, 2**63, 8]),
    }.items():
        with pytest.raises(ValueError, match=problem):
            call()
    assert_equal(ops.all_gather(x, 1, g), x.repeat(1, 3))


@pytest.mark.parametrize("others", [[2, 2, 2], [2, 3, 1]])
@pytest.mark.parametrize("operation", ["all_gather_v", "reduce_scatter_v"])
def test_ranks_that_disagree_about_counts_all_raise_and_write_nothing(world, operation, others):
    counts = [2, 1, 3] if world.rank == 0 else others
    tensors = [world.full(counts[world.rank], 1), world.full(6, 7)]
    source, target = tensors if operation == "all_gather_v" else reversed(tensors)
    before = target.clone()
    group = symm_mem.get_group(world.name, world.device)
    with pytest.raises(symmem.Error):
        getattr(symmem, operation)(group, source, target, counts)
        world.check()
    assert_equal(target, before)


def build_group(world, prefix):
    """As vLLM does for elastic expert parallelism."""
    store = dist.PrefixStore(prefix, world.store)
    group = dist.ProcessGroup(store, world.rank, world.size)
    gloo = dist.ProcessGroupGloo(store, world.rank, world.size, timedelta(minutes=2))
    group._set_default_backend(group.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, gloo)
    return group


@ranks(3, backend=None)
def test_groups_that_torch_does_not_list_work(world):
    x = world.full(2, 1)
    first, second = build_group(world, "first"), build_group(world, "second")
    assert symm_mem.rendezvous(world.empty(4), first).world_size == 3
    assert symm_mem.get_group(second, world.device) is not symm_mem.get_group(first, world.device)
    for group in (first, second):
        assert_equal(ops.all_reduce(x, "sum", group.group_name), x * 3)

    gone = []
    for turn in range(2):  # The name returns while its first holder is alive.
        group = build_group(world, f"turn {turn}")
        group._set_group_name("experts")
        _register_process_group("experts", group)
        gone.append((group, symm_mem.get_group(group, world.device)))
        assert_equal(ops.all_reduce(x, "sum", "experts"), x * 3)
        world.meet()
        _unregister_process_group("experts")
        with pytest.raises(ValueError, match="destroyed"):
            symm_mem.get_group(group, world.device)
    assert gone[0][1] is not gone[1][1]


@ranks(3, backend=None)
def test_on_failure_is_called_without_a_call_and_may_close_the_group(world):
    errors = queue.SimpleQueue()

    def note(error):
        group.close()
        errors.put(error)

    group = symmem.Group.from_environment(device=world.device, on_failure=note)
    world.meet()
    if world.rank == 1:
        world.die()
    error = errors.get(timeout=60)
    assert (type(error), error.code, error.rank) == (symmem.Error, "peer_lost", 1)


@fresh
@ranks(3, backend="symmem")
def test_torchs_groups_report_a_failure_without_a_call(world):
    errors = queue.SimpleQueue()
    symm_mem.on_failure(errors.put)
    dist.destroy_process_group(dist.new_group())
    other = symm_mem.get_group(dist.new_group(), world.device)
    symm_mem.check()
    world.meet()
    if world.rank == 2:
        other.abort("no more")
    assert "no more" in str(errors.get(timeout=60))
    with raises("aborted", "rank 2"):
        symm_mem.check()
