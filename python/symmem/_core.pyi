# Made by `make surface`.
from collections.abc import Callable, Sequence
from typing import Any

import symmem._types

class BackendInfo:
    """Whether a backend can be used here."""

    @property
    def name(self) -> str: ...
    @property
    def available(self) -> bool: ...
    @property
    def version(self) -> str: ...
    @property
    def reason(self) -> str:
        """Why it is unavailable, and how to get it."""

    @property
    def limits(self) -> str:
        """What it cannot do with the version found."""

    def __repr__(self) -> str: ...

def backend_info(backend: str = "auto") -> BackendInfo:
    """Looks for one backend, or for the best. Creates no CUDA context."""

def backends() -> list[BackendInfo]:
    """Every backend, available or not."""

def is_cuda_available() -> bool: ...
def is_nccl_available() -> bool: ...
def is_nvshmem_available() -> bool: ...
def device_count() -> int:
    """The number of CUDA devices; 0 without a driver."""

def has_multicast_support(device: symmem._types.DeviceLike) -> bool:
    """Whether the device could be part of a multicast address."""

def local_rank() -> int:
    """The launcher's rank for this process on its machine."""

def _version() -> str: ...

class Buffer:
    """A contiguous array in symmetric memory, which it lends through DLPack."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def pointer(self) -> int: ...
    def view(self, shape: object, dtype: symmem._types.DTypeLike, byte_offset: int = 0) -> Buffer:
        """The same memory with another shape or type."""

    def __dlpack__(self, **request: object) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __array__(self, dtype: object | None = None, copy: object | None = None) -> object: ...
    def __repr__(self) -> str: ...

class PoolStatistics:
    @property
    def used_bytes(self) -> int: ...
    @property
    def peak_used_bytes(self) -> int: ...
    @property
    def reserved_bytes(self) -> int: ...
    @property
    def segments(self) -> int: ...
    @property
    def allocations(self) -> int: ...
    @property
    def cache_hits(self) -> int: ...

class Pool:
    """A caching allocator of memory that groups can share."""

    def __init__(
        self,
        device: symmem._types.DeviceLike = "cpu",
        *,
        backend: str = "auto",
        limit: int | None = None,
    ) -> None: ...
    def allocate(
        self,
        shape: object,
        dtype: symmem._types.DTypeLike = "float32",
        *,
        stream: symmem._types.StreamLike | None = None,
    ) -> Buffer:
        """Local. The contents start unspecified."""

    def trim(self) -> None:
        """Returns every unused segment to the backend."""

    def set_limit(self, nbytes: int) -> None: ...
    def statistics(self) -> PoolStatistics: ...
    @property
    def device(self) -> str: ...
    @property
    def backend(self) -> str: ...

def _list_in_allocator(buffer: Buffer) -> Buffer: ...
def _is_in_allocator(address: int) -> bool: ...
def _find_in_allocator(
    address: int, nbytes: int, stream: symmem._types.StreamLike | None
) -> Buffer | None: ...
def _kernel_constants() -> dict[str, int]: ...

class Window:
    """One buffer as it is on every rank of a group."""

    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    @property
    def channels(self) -> int: ...
    @property
    def local(self) -> Buffer: ...
    def can_reach(self, rank: int) -> bool:
        """Whether that rank is on this host. Any call that names another raises."""

    def has_native_atomics(self, rank: int) -> bool:
        """
        Whether atomics work on that rank's memory. Over PCIe they do not, and adding raises.
        """

    def peer(self, rank: int) -> Buffer:
        """That rank's buffer, on this rank's device."""

    def view(self, shape: object, dtype: symmem._types.DTypeLike, byte_offset: int = 0) -> Window:
        """The same part of every rank's buffer, with the same signal pad."""

    @property
    def signal_pad(self) -> Window:
        """The ranks' signal pads, as a window of uint32."""

    @property
    def pointer_table(self) -> int:
        """
        The address of a table, on the group's device, of where each rank's allocation starts.
        """

    @property
    def offset(self) -> int:
        """The bytes from an allocation's start to this window's."""

    @property
    def multicast_pointer(self) -> int:
        """0 without multicast."""

    @property
    def multicast_reason(self) -> str: ...
    def _signals(self, timeout: symmem._types.Timeout | None) -> tuple[int, ...]: ...
    def has_multicast_support(self) -> bool: ...
    def signal(
        self,
        peer: int,
        channel: int = 0,
        *,
        stream: symmem._types.StreamLike | None = None,
        lane: int | None = 0,
        timeout: symmem._types.Timeout | None = None,
        algorithm: str | None = "auto",
        max_blocks: int | None = 0,
    ) -> None:
        """Raises this rank's flag on the peer, after this rank's earlier writes."""

    def wait(
        self,
        peer: int,
        channel: int = 0,
        *,
        stream: symmem._types.StreamLike | None = None,
        lane: int | None = 0,
        timeout: symmem._types.Timeout | None = None,
        algorithm: str | None = "auto",
        max_blocks: int | None = 0,
    ) -> None:
        """Takes one signal from the peer."""

    def barrier(
        self,
        channel: int = 0,
        *,
        stream: symmem._types.StreamLike | None = None,
        lane: int | None = 0,
        timeout: symmem._types.Timeout | None = None,
        algorithm: str | None = "auto",
        max_blocks: int | None = 0,
    ) -> None:
        """Signals every peer and waits for every peer."""

    def put(
        self,
        peer: int,
        source: symmem._types.ArrayLike | None,
        *,
        stream: symmem._types.StreamLike | None = None,
        lane: int | None = 0,
        timeout: symmem._types.Timeout | None = None,
        algorithm: str | None = "auto",
        max_blocks: int | None = 0,
    ) -> None:
        """Copies to the start of the peer's window."""

    def get(
        self,
        peer: int,
        destination: symmem._types.ArrayLike | None,
        *,
        stream: symmem._types.StreamLike | None = None,
        lane: int | None = 0,
        timeout: symmem._types.Timeout | None = None,
        algorithm: str | None = "auto",
        max_blocks: int | None = 0,
    ) -> None:
        """Copies from the start of the peer's window."""

    def update(
        self,
        peer: int,
        index: int,
        how: str,
        value: int,
        *,
        stream: symmem._types.StreamLike | None = None,
        lane: int | None = 0,
        timeout: symmem._types.Timeout | None = None,
        algorithm: str | None = "auto",
        max_blocks: int | None = 0,
    ) -> None:
        """Changes a word of the peer's, atomically; `how` is 'set' or 'add'."""

    def wait_until(
        self,
        peer: int,
        index: int,
        test: str,
        value: int,
        *,
        stream: symmem._types.StreamLike | None = None,
        lane: int | None = 0,
        timeout: symmem._types.Timeout | None = None,
        algorithm: str | None = "auto",
        max_blocks: int | None = 0,
    ) -> None:
        """
        Waits until this rank's word, which the peer writes, passes a test such as '>='.
        """

    def put_with_signal(
        self,
        peer: int,
        source: symmem._types.ArrayLike | None,
        flags: Window,
        index: int,
        how: str,
        value: int,
        *,
        stream: symmem._types.StreamLike | None = None,
        lane: int | None = 0,
        timeout: symmem._types.Timeout | None = None,
        algorithm: str | None = "auto",
        max_blocks: int | None = 0,
    ) -> None:
        """put(), then flags.update()."""

class ThreadWorld:
    """Where threads meet, each as one rank."""

    def __init__(self, size: int) -> None: ...

class Group:
    """Ranks that share memory. Forming one is collective."""

    @staticmethod
    def from_environment(
        *,
        device: symmem._types.DeviceLike = "cpu",
        backend: str = "auto",
        timeout: symmem._types.Timeout | None = None,
        lanes: int = 1,
        signal_pad_bytes: int = 9216,
        name: str = "",
        nccl_communicator: int = 0,
        on_failure: Callable[[Any], object] | None = None,
        cpu_threads: int = 1,
        sum_algorithm: str | None = None,
    ) -> Group:
        """
        The ranks of `symmem run`, torchrun, mpirun or srun; one without a launcher.
        """

    @staticmethod
    def from_store(
        store: object,
        rank: int,
        size: int,
        *,
        device: symmem._types.DeviceLike = "cpu",
        backend: str = "auto",
        timeout: symmem._types.Timeout | None = None,
        lanes: int = 1,
        signal_pad_bytes: int = 9216,
        name: str = "",
        nccl_communicator: int = 0,
        on_failure: Callable[[Any], object] | None = None,
        cpu_threads: int = 1,
        sum_algorithm: str | None = None,
    ) -> Group:
        """
        Ranks that share a store: `set(key, text)`, and `get(key)`, which gives None at once if unset.
        """

    @staticmethod
    def from_threads(
        world: ThreadWorld,
        rank: int,
        *,
        device: symmem._types.DeviceLike = "cpu",
        backend: str = "auto",
        timeout: symmem._types.Timeout | None = None,
        lanes: int = 1,
        signal_pad_bytes: int = 9216,
        name: str = "",
        nccl_communicator: int = 0,
        on_failure: Callable[[Any], object] | None = None,
        cpu_threads: int = 1,
        sum_algorithm: str | None = None,
    ) -> Group:
        """Threads that share a ThreadWorld."""

    def subgroup(self, ranks: Sequence[int]) -> Group:
        """A group of those ranks, in that order. Only they call it."""

    def shrink(self, patience: symmem._types.Timeout | None = None) -> Group:
        """How survivors go on: a group of the ranks that call this."""

    def local_team(self) -> Group:
        """The subgroup of the ranks on this rank's host."""

    def cross_team(self) -> Group:
        """The subgroup of the ranks that have this rank's place on their hosts."""

    @property
    def hosts(self) -> list[int]:
        """Each rank's host, numbered from 0."""

    @property
    def engine(self) -> str:
        """What joins the hosts; empty on one host."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def global_ranks(self) -> list[int]: ...
    @property
    def device(self) -> str: ...
    @property
    def backend(self) -> str: ...
    @property
    def backend_reason(self) -> str: ...
    @property
    def nccl_communicator(self) -> int: ...
    @property
    def pool(self) -> Pool:
        """The pool behind allocate()."""

    def allocate(
        self,
        shape: object,
        dtype: symmem._types.DTypeLike = "float32",
        *,
        stream: symmem._types.StreamLike | None = None,
    ) -> Buffer:
        """Local. The contents start unspecified."""

    def rendezvous(
        self,
        buffer: object | None,
        *,
        stream: symmem._types.StreamLike | None = None,
        timeout: symmem._types.Timeout | None = None,
    ) -> Window:
        """Collective once for each allocation; a repeat is local."""

    def check(self) -> None:
        """Raises the group's failure, if it has one. Does not wait."""

    def synchronize(self, stream: symmem._types.StreamLike | None = None) -> None:
        """Waits for the stream. GPU results are valid once this returns."""

    def abort(self, reason: str = "") -> None:
        """
        Fails the group and ends its waits on every rank. Safe from any thread.
        """

    def close(self) -> None:
        """Waits for this rank's queued calls and leaves the group."""

    def __enter__(self) -> Group: ...
    def __exit__(self, *details: object) -> None: ...
    def __repr__(self) -> str: ...
    def register_pool(
        self,
        pool: Pool,
        mode: str,
        new_segments: str = "deferred",
        *,
        timeout: symmem._types.Timeout | None = None,
    ) -> None:
        """
        Collective. Registers the pool's segments as 'symmetric' or 'local', later ones too.
        """

    def deregister_pool(self, pool: Pool, *, timeout: symmem._types.Timeout | None = None) -> None:
        """Collective. Undoes register_pool()."""

    def sync_pool(self, pool: Pool, *, timeout: symmem._types.Timeout | None = None) -> None:
        """
        Collective. Registers the segments that a registered pool has made since.
        """

    def reserve(
        self, pool: Pool, nbytes: int, *, timeout: symmem._types.Timeout | None = None
    ) -> None:
        """Collective. Gives a registered pool that much registered room."""

    def registration_of(self, address: int) -> str | None:
        """How the segment that holds the address is registered, if it is."""

    def suspend(
        self, *, keep_contents: bool = False, timeout: symmem._types.Timeout | None = None
    ) -> None:
        """
        Collective. Gives the group's memory back, and keeps its addresses for resume().
        """

    def resume(self, *, timeout: symmem._types.Timeout | None = None) -> None:
        """
        Collective. Every buffer, window and graph works again. If it raises, try again.
        """

    @property
    def is_suspended(self) -> bool: ...

def _new_allocator(backend: str) -> tuple[int, int, int]:
    """Its number, and the addresses of its two functions."""

def _allocator_of(segment: int) -> int | None: ...
def _allocator_pool(allocator: int, ordinal: int) -> Pool: ...
def _compare_registered_pools(group: Group) -> None: ...

class Request:
    """Work that has been started. It keeps its arrays alive."""

    def test(self) -> bool:
        """Whether the work has ended. Raises if it has failed."""

    def wait(
        self,
        timeout: symmem._types.Timeout | None = None,
        *,
        stream: symmem._types.StreamLike | None = None,
    ) -> None:
        """
        Blocks, or on a GPU holds a stream back. With a timeout it always blocks.
        """

    def cancel(self) -> bool:
        """Whether it ended the work. Cancelling a collective fails the group."""

    @property
    def source(self) -> int | None:
        """Who sent the first message that was received."""

    def on_completion(self, callback: Callable[[], object]) -> None:
        """Has it called once the work has ended, perhaps on the group's thread."""

def start(function: Callable[..., object], /, *arguments: object, **keywords: object) -> Request:
    """
    Calls the function, and starts the collectives or messages that it makes as one request.
    """

def _drain(group: Group, stream: symmem._types.StreamLike | None) -> None: ...
def _linger(group: Group, patience: symmem._types.Timeout) -> None: ...
def all_reduce(
    group: Group,
    input: symmem._types.ArrayLike | None,
    output: symmem._types.ArrayLike | None = None,
    op: str | None = "sum",
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """
    Combines all ranks' inputs, in rank order. Without an output, in place.
    """

def reduce(
    group: Group,
    input: symmem._types.ArrayLike | None,
    output: symmem._types.ArrayLike | None,
    root: int | None,
    op: str | None = "sum",
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """The same, into the root's output alone."""

def reduce_scatter(
    group: Group,
    input: symmem._types.ArrayLike | None,
    output: symmem._types.ArrayLike | None,
    op: str | None = "sum",
    axis: int | None = None,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """
    Rank r gets the reduction of shard r: of the flat input, or along axis 0 or 1.
    """

def all_gather(
    group: Group,
    input: symmem._types.ArrayLike | None,
    output: symmem._types.ArrayLike | None,
    axis: int | None = None,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """Shard r of the output, flat or along axis 0 or 1, is rank r's input."""

def all_gather_v(
    group: Group,
    input: symmem._types.ArrayLike | None,
    output: symmem._types.ArrayLike | None,
    counts: Sequence[int] | None,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """
    all_gather with packed shards of the given numbers of elements, by rank.
    """

def reduce_scatter_v(
    group: Group,
    input: symmem._types.ArrayLike | None,
    output: symmem._types.ArrayLike | None,
    counts: Sequence[int] | None,
    op: str | None = "sum",
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """
    reduce_scatter with packed shards of the given numbers of elements, by rank.
    """

def gather(
    group: Group,
    input: symmem._types.ArrayLike | None,
    output: symmem._types.ArrayLike | None,
    root: int | None,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """Shard r of the root's output is rank r's input."""

def scatter(
    group: Group,
    input: symmem._types.ArrayLike | None,
    output: symmem._types.ArrayLike | None,
    root: int | None,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """Rank r gets shard r of the root's input."""

def broadcast(
    group: Group,
    data: symmem._types.ArrayLike | None,
    root: int | None,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """Gives every rank the root's data."""

def all_to_all(
    group: Group,
    input: symmem._types.ArrayLike | None,
    output: symmem._types.ArrayLike | None,
    axes: tuple[int, int] | None = None,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """
    Shard s of rank r is shard r of rank s. `axes` are those that cut the input and output.
    """

def all_to_all_v(
    group: Group,
    input: symmem._types.ArrayLike | None,
    send_counts: Sequence[int] | None,
    output: symmem._types.ArrayLike | None,
    receive_counts: Sequence[int] | None,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """The same with packed shards of the given numbers of elements."""

def tile_reduce(
    group: Group,
    inputs: Sequence[symmem._types.ArrayLike] | None,
    roots: Sequence[int] | None,
    outputs: Sequence[symmem._types.ArrayLike] | None,
    op: str | None = "sum",
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """
    Reduces the matrix `inputs[i]` onto `roots[i]`; `outputs` are this rank's, in order.
    """

def barrier(
    group: Group,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """Completes once every rank has entered it."""

def send(
    group: Group,
    input: symmem._types.ArrayLike | None,
    peer: int | None,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
    tag: int | None = 0,
) -> None:
    """May wait for the peer's receive."""

def receive(
    group: Group,
    output: symmem._types.ArrayLike | None,
    peer: int | None | None,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
    tag: int | None = 0,
) -> int | None:
    """
    Takes the peer's next message with that tag, or any rank's for None. Gives the sender.
    """

def send_receive(
    group: Group,
    input: symmem._types.ArrayLike | None,
    receiver: int | None,
    output: symmem._types.ArrayLike | None,
    sender: int | None,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> None:
    """Both at once, so that a ring cannot deadlock."""

def copy(
    group: Group,
    source: symmem._types.ArrayLike | None,
    destination: symmem._types.ArrayLike | None,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> None:
    """Copies between the host, the device and peers, in stream order."""

def write_value(
    group: Group,
    words: symmem._types.ArrayLike | None,
    index: int,
    value: int,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> None:
    """
    Stores a 32-bit word after the stream's earlier writes, without a kernel.
    """

def _barrier_over(
    group: Group,
    nbytes: int,
    digest: int,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> None:
    """A barrier that compares a size and a digest."""

def _count_rejection(
    group: Group, stream: symmem._types.StreamLike | None = None, lane: int = 0
) -> None:
    """Counts a call that Python refused."""

def _has_window(group: Group, address: int) -> bool:
    """Whether the memory has had its rendezvous."""

def all_to_all_vdev(
    group: Group,
    input: symmem._types.ArrayLike | None,
    output: symmem._types.ArrayLike | None,
    in_splits: symmem._types.ArrayLike | None,
    out_splits_offsets: symmem._types.ArrayLike | None,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """
    `in_splits[r]` rows go to rank r. The table gets the sizes, then the first rows.
    """

def all_to_all_vdev_2d(
    group: Group,
    input: symmem._types.ArrayLike | None,
    output: symmem._types.ArrayLike | None,
    in_splits: symmem._types.ArrayLike | None,
    out_splits_offsets: symmem._types.ArrayLike | None,
    major_align: int | None = 1,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """
    `in_splits[r * E + e]` rows go to expert e of rank r, and arrive by expert.
    """

def all_to_all_vdev_2d_offset(
    group: Group,
    input: symmem._types.ArrayLike | None,
    output: symmem._types.ArrayLike | None,
    in_splits_offsets: symmem._types.ArrayLike | None,
    out_splits_offsets: symmem._types.ArrayLike | None,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """The inverse of all_to_all_vdev_2d."""

def all_reduce_rms_norm(
    group: Group,
    input: symmem._types.ArrayLike | None,
    output: symmem._types.ArrayLike | None,
    weight: symmem._types.ArrayLike | None,
    epsilon: float | None = 1e-06,
    residual: symmem._types.ArrayLike | None = None,
    residual_output: symmem._types.ArrayLike | None = None,
    weight_offset: float | None = 0.0,
    fp8_output: symmem._types.ArrayLike | None = None,
    scale: symmem._types.ArrayLike | None = None,
    scale_output: symmem._types.ArrayLike | None = None,
    scale_layout: str | None = "per_row",
    power_of_two: bool | None = False,
    *,
    stream: symmem._types.StreamLike | None = None,
    lane: int | None = 0,
    timeout: symmem._types.Timeout | None = None,
    algorithm: str | None = "auto",
    max_blocks: int | None = 0,
) -> str:
    """
    RMSNorm, over the last axis, of the sum of all ranks' inputs and the residual.
    """

class ExpertExchange:
    """Sends tokens to their experts and brings the results back."""

    def __init__(
        self,
        group: Group,
        *,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        dtype: symmem._types.DTypeLike,
        major_align: int = 1,
        stream: symmem._types.StreamLike | None = None,
        timeout: symmem._types.Timeout | None = None,
        side_bytes: Sequence[int] = (),
        experts_by_rank: Sequence[int] = (),
    ) -> None:
        """Collective."""

    def with_shape(
        self,
        *,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        dtype: symmem._types.DTypeLike,
        major_align: int = 1,
        stream: symmem._types.StreamLike | None = None,
        timeout: symmem._types.Timeout | None = None,
        side_bytes: Sequence[int] = (),
        experts_by_rank: Sequence[int] = (),
    ) -> ExpertExchange:
        """
        Collective. The same exchange for another shape, in the same memory if it fits.
        """

    def dispatch(
        self,
        tokens: symmem._types.ArrayLike | None,
        expert_ids: symmem._types.ArrayLike | None,
        output: symmem._types.ArrayLike | None,
        splits_offsets: symmem._types.ArrayLike | None,
        positions: symmem._types.ArrayLike | None,
        *,
        stream: symmem._types.StreamLike | None = None,
        lane: int | None = 0,
        timeout: symmem._types.Timeout | None = None,
        algorithm: str | None = "auto",
        max_blocks: int | None = 0,
    ) -> None:
        """
        Also fills two int64 arrays for combine(): 2 by `experts`, and tokens by `top_k`.
        """

    def combine(
        self,
        results: symmem._types.ArrayLike | None,
        weights: symmem._types.ArrayLike | None,
        output: symmem._types.ArrayLike | None,
        splits_offsets: symmem._types.ArrayLike | None,
        positions: symmem._types.ArrayLike | None,
        *,
        stream: symmem._types.StreamLike | None = None,
        lane: int | None = 0,
        timeout: symmem._types.Timeout | None = None,
        algorithm: str | None = "auto",
        max_blocks: int | None = 0,
    ) -> None:
        """
        Each token gets the sum of its experts' rows times its float32 weights.
        """

    def dispatch_fixed(
        self,
        inputs: symmem._types.ArrayLike | None,
        expert_ids: symmem._types.ArrayLike | None,
        outputs: symmem._types.ArrayLike | None,
        routes: symmem._types.ArrayLike | None,
        weights: symmem._types.ArrayLike | None = None,
        routed_weights: symmem._types.ArrayLike | None = None,
        counts: symmem._types.ArrayLike | None = None,
        layout: str | None = "by_rank",
        phase: str | None = "both",
        *,
        stream: symmem._types.StreamLike | None = None,
        lane: int | None = 0,
        timeout: symmem._types.Timeout | None = None,
        algorithm: str | None = "auto",
        max_blocks: int | None = 0,
    ) -> None:
        """
        Sends each input's rows to the output beside it, and fills the routing's arrays.
        """

    def combine_fixed(
        self,
        results: symmem._types.ArrayLike | None,
        routes: symmem._types.ArrayLike | None,
        output: symmem._types.ArrayLike | None,
        routed_weights: symmem._types.ArrayLike | None = None,
        layout: str | None = "by_rank",
        phase: str | None = "both",
        *,
        stream: symmem._types.StreamLike | None = None,
        lane: int | None = 0,
        timeout: symmem._types.Timeout | None = None,
        algorithm: str | None = "auto",
        max_blocks: int | None = 0,
    ) -> None:
        """Each token gets the sum of its ranks' rows, in rank order."""

    def buffers(self) -> tuple[list[Buffer], Buffer, Buffer]:
        """
        Where the payloads, routes and weights arrive: outputs by rank that need no copy.
        """
