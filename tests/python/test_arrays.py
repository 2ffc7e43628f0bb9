"""Plain symmem, on NumPy and CuPy arrays."""

import array
import ctypes
import gc
import threading

import numpy as np
import pytest
import symmem
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import raises, ranks

pytestmark = ranks(3, backend=None)


def start(world, **options):
    xp = pytest.importorskip("cupy") if world.device.type == "cuda" else np
    return xp, symmem.Group.from_environment(device=world.device, **options)


def same(group, actual, expected):
    group.synchronize()
    assert actual.dtype == expected.dtype and actual.tolist() == expected.tolist()


def inputs(xp, size, *shape, dtype="float32"):
    return xp.asarray((np.random.default_rng(1).normal(size=(size, *shape)) * 9).astype(dtype))


def total(values):
    return sum(values[1:], values[0])


def test_peers_share_memory_without_copies(world):
    xp, group = start(world)
    buffer = group.allocate((2, 3), xp.int32)
    assert (buffer.shape, buffer.dtype, buffer.nbytes) == ((2, 3), "int32", 24)
    window = group.rendezvous(buffer)
    xp.from_dlpack(window.peer(world.next))[:] = world.rank
    window.signal(world.next)
    window.wait(world.previous)
    same(group, xp.from_dlpack(buffer), xp.full((2, 3), world.previous, "int32"))
    assert torch.from_dlpack(buffer).data_ptr() == buffer.pointer == window.local.pointer

    last = xp.from_dlpack(window.view(1, "int32", 20).peer(world.next))
    del buffer, window
    gc.collect()
    same(group, last, xp.full(1, world.rank, "int32"))


def test_collectives_match_plain_loops(world):
    xp, group = start(world)
    rank, size = world.rank, world.size
    values = inputs(xp, size, size, 2 * size)
    own, summed = values[rank], total(values)

    def run(operation, shape, expected, *arguments, **options):
        output = xp.zeros(shape, "float32")
        operation(group, own, output, *arguments, **options)
        same(group, output, xp.zeros_like(output) if expected is None else expected)

    run(symmem.all_reduce, own.shape, summed)
    run(symmem.all_reduce, own.shape, values.max(0), "max", algorithm="staged")
    run(symmem.reduce, own.shape, summed if rank == 1 else None, 1)
    run(symmem.reduce_scatter, 2 * size, summed[rank])
    run(symmem.reduce_scatter, (size, 2), summed[:, 2 * rank : 2 * rank + 2], axis=1)
    run(symmem.all_gather, values.shape, values)
    run(symmem.all_gather, (size, 2 * size * size), xp.hstack(list(values)), axis=1)
    run(symmem.gather, values.shape, values if rank == 2 else None, 2)
    run(symmem.scatter, 2 * size, values[0, rank], 0)
    run(symmem.all_to_all, own.shape, values[:, rank])
    columns = xp.vstack(list(values[:, :, 2 * rank : 2 * rank + 2]))
    run(symmem.all_to_all, columns.shape, columns, axes=(1, 0))

    tile = xp.zeros((2, 3), "float32")
    symmem.tile_reduce(group, [own[1:, 2:5]], [0], [tile] if rank == 0 else [])
    same(group, tile, summed[1:, 2:5] * (rank == 0))

    data = xp.full(5, rank, "int16")
    symmem.broadcast(group, data, 1)
    same(group, data, xp.full(5, 1, "int16"))
    received = xp.zeros(size * rank, "int16")
    sent = xp.full(sum(range(size)), rank, "int16")
    symmem.all_to_all_v(group, sent, list(range(size)), received, [rank] * size)
    same(group, received, xp.repeat(xp.arange(size, dtype="int16"), rank))

    symmem.send_receive(group, own, world.next, tile := xp.empty_like(own), world.previous)
    same(group, tile, values[world.previous])
    symmem.barrier(group)


def test_one_sided_calls(world):
    xp, group = start(world)
    inbox = group.rendezvous(group.allocate(4, "float32"))
    flags = inbox.signal_pad.view(1, "uint64", 64)
    inbox.put_with_signal(world.next, xp.full(4, world.rank, "float32"), flags, 0, "add", 2**40)
    flags.wait_until(world.previous, 0, ">=", 2**40)
    same(group, xp.from_dlpack(inbox.local), xp.full(4, world.previous, "float32"))
    inbox.barrier()

    inbox.get(world.next, fetched := xp.zeros(4, "float32"))
    same(group, fetched, xp.full(4, world.rank, "float32"))
    words = inbox.signal_pad.view(1, "uint32", 128)
    symmem.write_value(group, words.peer(world.next), 0, 7)
    words.wait_until(world.previous, 0, "==", 7)
    symmem.copy(group, fetched, on_host := np.zeros(4, "float32"))
    same(group, on_host, np.full(4, world.rank, "float32"))


@ranks(2, backend=None)
def test_one_sided_calls_take_the_windows_type_or_bytes(world):
    group = symmem.Group.from_environment(device=world.device)
    inbox = group.rendezvous(group.allocate(4, "float32"))
    flags = inbox.signal_pad.view(1, "uint64", 64)
    own = torch.from_dlpack(inbox.local).fill_(1)
    world.meet()
    for dtype in (torch.int32, torch.bfloat16, torch.float8_e4m3fnuz):
        other = world.full(4, 7).to(dtype)
        for call, more in [
            (inbox.put, ()),
            (inbox.get, ()),
            (inbox.put_with_signal, (flags, 0, "add", 1)),
        ]:
            with pytest.raises(ValueError, match=r"float32.*view the window"):
                call(world.next, other, *more)
        assert other.float().tolist() == [7] * 4
    world.meet()
    assert own.tolist() == [1] * 4 and not torch.from_dlpack(flags.local).item()
    world.meet()

    inbox.put(world.next, world.full(2, 7).view(torch.uint8))
    inbox.view(8, "uint8", 8).put(world.next, world.full(2, 9))
    world.meet()
    assert own.tolist() == [7, 7, 9, 9]


@ranks(2, backend=None, devices="cpu")
def test_the_buffer_protocols_other_forms_are_summed_or_refused(world):
    _, group = start(world)
    for numbers in [
        (ctypes.c_float * 4)(1, 2, 3, 4),
        (ctypes.c_int16 * 2 * 2)((1, 2), (3, 4)),
        (ctypes.c_long * 0)(),
        ctypes.c_double(1.5),
        memoryview(bytearray([1, 2, 3, 4])).cast("B", (2, 2)),
    ]:
        expected = 2 * np.array(numbers)
        symmem.all_reduce(group, numbers)
        same(group, np.array(numbers), expected)

    class Pair(ctypes.Structure):
        _fields_ = (("first", ctypes.c_float), ("second", ctypes.c_int))

    for others in [
        (Pair * 2)(),
        (ctypes.c_float.__ctype_be__ * 4)(),
        ctypes.pointer(ctypes.c_float()),
        (ctypes.py_object * 2)(1, 2),
        np.ones(4, ">f4"),
        np.ones(4, "f4, i1")["f0"],
    ]:
        with pytest.raises(TypeError, match="array of numbers"):
            symmem.all_reduce(group, others)
    symmem.barrier(group)


@ranks(2, backend=None, devices="cuda")
def test_calls_follow_cupys_current_stream(world):
    cupy, group = start(world)
    with cupy.cuda.Stream(non_blocking=True):
        values = cupy.ones(1 << 24, "float32")
        for _ in range(4):
            symmem.all_reduce(group, values)
            values += 1
        assert float(values.min()) == float(values.max()) == 31


@ranks(2, backend=None, devices="cpu")
def test_any_type_size_and_offset_is_exact(world):
    _, group = start(world)
    buffer = group.allocate(1 << 17, "uint8")
    group.rendezvous(buffer)

    @settings(derandomize=True, deadline=None, max_examples=60, database=None)
    @given(
        st.sampled_from(["float32", "float64", "int8", "int32", "int64"]),
        st.integers(0, 9000),
        st.integers(0, 9),
        st.booleans(),
    )
    def check(dtype, count, offset, is_symmetric):
        values = inputs(np, 2, count, dtype=dtype)
        own = np.asarray(buffer).view(dtype)[offset : offset + count]
        own = own if is_symmetric else own.copy()
        own[:] = values[world.rank]
        symmem.all_reduce(group, own)
        same(group, own, total(values))

    check()


@ranks(2, backend=None, devices="cpu")
def test_bad_arguments_on_all_ranks_leave_the_group_usable(world):
    _, group = start(world)
    good = np.ones((4, 4), "float32")
    frozen = np.frombuffer(bytes(16), "float32")
    for error, message, arguments, options in [
        (TypeError, "DLPack or the buffer protocol", ([1.0],), {}),
        (ValueError, "max is not defined for complex64", (good.astype("F"), None, "max"), {}),
        (ValueError, "expanded", (np.lib.stride_tricks.as_strided(good, (4,), (0,)),), {}),
        (ValueError, "read-only", (frozen,), {}),
        (ValueError, "has 4 elements, but must have 16", (good, np.ones(4, "float32")), {}),
        (ValueError, "choose from sum", (good, None, "mean!"), {}),
        (TypeError, "op must be a str", (good, None, 3), {}),
        (ValueError, "lane 5 does not exist", (good,), {"lane": 5}),
        (ValueError, "out of range", (good,), {"lane": 2**70}),
        (ValueError, "must be positive", (good,), {"timeout": float("nan")}),
        (TypeError, "a CUDA stream", (good,), {"stream": "default"}),
    ]:
        with pytest.raises(error, match=message):
            symmem.all_reduce(group, *arguments, **options)
    for error, message, shape, dtype in [
        (ValueError, "use 0 or more", -1, "float32"),
        (ValueError, "overflows", (2**40, 2**40), "float32"),
        (TypeError, "sequence of ints", 1.5, "float32"),
        (ValueError, "not a data type", 1, "float7"),
    ]:
        with pytest.raises(error, match=message):
            group.allocate(shape, dtype)
    with pytest.raises(TypeError, match="Buffer from allocate"):
        group.rendezvous(good)
    with raises("out_of_memory"):
        group.allocate(2**58, "uint8")

    numbers = array.array("i", [1, 2])
    symmem.all_reduce(group, numbers, timeout="30s")
    assert list(numbers) == [2, 4]


@ranks(2, backend=None, devices="cpu")
@pytest.mark.parametrize(
    "bad",
    [
        (None,),
        (np.ones(4), None, None),
        ([1.0],),
        ([np.ones(2), np.ones(2, "float32")],),
        (np.ones(4), None, 0),
    ],
)
def test_a_call_that_one_rank_refuses_is_never_paired_with_its_next(world, bad):
    _, group = start(world)
    if world.rank == 0:
        with pytest.raises((TypeError, ValueError)):
            symmem.all_reduce(group, *bad)
    values = np.ones(4, "float32")
    with raises("mismatch", "rejected"):
        symmem.all_reduce(group, values)
    assert values.tolist() == [1] * 4


@ranks(2, backend=None, devices="cpu")
def test_pools_cache_and_register(world):
    _, group = start(world)
    pool = symmem.Pool(limit=8 << 20)
    group.register_pool(pool, "symmetric", "immediate")
    first = pool.allocate(1 << 16).pointer
    buffer = pool.allocate(1 << 16)
    assert buffer.pointer == first and pool.statistics().cache_hits == 1
    assert group.registration_of(first) == "symmetric"
    np.asarray(buffer)[:] = 1
    assert symmem.all_reduce(group, buffer) == "two_shot"
    group.deregister_pool(pool)
    assert group.registration_of(first) is None
    with raises("out_of_memory", "limit"):
        pool.allocate(1 << 22)


def test_threads_are_ranks_since_waits_release_the_lock():
    world, results = symmem.ThreadWorld(3), {}

    def work(rank):
        with symmem.Group.from_threads(world, rank, timeout=60) as group:
            results[rank] = np.array([rank + 1])
            symmem.all_reduce(group, results[rank])

    threads = [threading.Thread(target=work, args=(rank,)) for rank in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [result[0] for result in results.values()] == [6, 6, 6]


def test_a_stores_own_exception_comes_out():
    class Broken:
        def get(self, key):
            raise ConnectionError("the store is down")

        set = get

    with pytest.raises(ConnectionError, match="is down"):
        symmem.Group.from_store(Broken(), 1, 2)


@ranks(1, backend=None, devices="cpu")
def test_backends_are_listed(world):
    assert [info.name for info in symmem.backends()] == ["host", "cuda", "nccl", "nvshmem"]
    assert symmem.backend_info("HOST").available
    with pytest.raises(ValueError, match="choose from"):
        symmem.backend_info("mpi")
