"""The process-group backend "symmem"."""

# The methods have the forms that torch.distributed calls, and not the base class's shorthands.
# mypy: disable-error-code="override, assignment"

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from symmem import Error, _core
from symmem.torch import _dense, _devices
from symmem.torch._channel import Channel
from symmem.torch._session import Session
from symmem.torch._work import FINISHED, Sequence

NAME = "symmem"

Step = tuple[Callable[..., None], tuple[Any, ...]]


class _Capabilities:
    """What torch asks of a device's backend."""

    supports_coalescing = False
    supports_splitting = False
    supports_tensor_alloc = staticmethod(lambda device: False)


def _lane_on(device: torch.device) -> int:
    return int(device.index is None)


def _count_rejection(group: _core.Group, device: torch.device) -> None:
    """The peers must not pair their call with this rank's next one."""
    with contextlib.suppress(Error):
        _core._count_rejection(group, stream=_devices.current_stream(device), lane=_lane_on(device))


def _perform(lane: _dense.Lane, device: torch.device, steps: tuple[Step, ...]) -> None:
    try:
        for function, arguments in steps:
            function(lane, *arguments)
    except Error:
        raise
    except Exception:
        _count_rejection(lane.group, device)
        raise


def _collective(method: Callable[..., dist.Work]) -> Callable[..., dist.Work]:
    """Counts what is refused before it reaches a lane."""

    @functools.wraps(method)
    def counted(self: "ProcessGroup", *args: Any, **kwargs: Any) -> dist.Work:
        try:
            return method(self, *args, **kwargs)
        except Error:
            raise
        except Exception:
            self._count_rejection()
            raise

    return counted


def _only(tensors: Any) -> Any:
    """Torch's own methods take a tensor, or a list with one for each of a rank's devices."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"a rank passes one tensor, not {len(tensors)}")
    return tensors[0]


def _operator(opts: Any) -> Any:
    return dist.ReduceOp(dist.ReduceOp.SUM) if opts is None else opts.reduceOp


class ProcessGroup(dist.ProcessGroup):
    """Torch's collectives on CPU and CUDA tensors."""

    def __init__(self, options: Any) -> None:
        # Torch 2.11 cannot give a subclass a store, so get_group_store() supplies it.
        super().__init__(options.group_rank, options.group_size)
        self._store = options.store
        self.session = Session(
            options.group_id,
            options.store,
            options.group_rank,
            options.group_size,
            options.timeout,
            options.global_ranks_in_group,
        )
        self._description = "undefined"
        self._timeout: timedelta | None = None
        self._sequences: dict[torch.device, Sequence] = {}
        self._channels: dict[tuple[torch.device, int, int, int], Channel] = {}
        # From here on, a rank that dies is noticed.
        self.session.group(_devices.CPU)

    def _run(
        self, opts: Any, inputs: list[Tensor], results: list[Tensor], *steps: Step
    ) -> dist.Work:
        device = inputs[0].device if inputs else _devices.CPU
        is_cpu = device.index is None
        timeout = getattr(opts, "timeout", None)
        if timeout is None or timeout.days < 0:  # Torch's "unset" is -1 ms.
            timeout = self._timeout
        lane = _dense.Lane(
            self.session.group(device), {"lane": _lane_on(device), "timeout": timeout}
        )
        sequence = self._sequences.get(device) or self._sequences.setdefault(
            device, Sequence(device)
        )
        if opts is not None and not opts.asyncOp:
            with sequence.turn:
                if sequence.queue:
                    sequence.run_until()
                _perform(lane, device, steps)
            return FINISHED
        work = sequence.submit(lambda: _perform(lane, device, steps), inputs, results)
        if is_cpu:
            sequence.run_in_background()
        else:
            sequence.run_until(work)
            # Torch cannot hold back the reuse of memory that is not from its own allocator.
            if not all(tensor.untyped_storage().resizable() for tensor in inputs + results):
                work.wait()
        return work

    def _count_rejection(self) -> None:
        """For a call whose device may be unknown: the peers may be making it on any."""
        for device, group in self.session.formed_groups().items():
            if device in self._sequences:
                self._sequences[device].run_until()
            _count_rejection(group, device)

    @_collective
    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        op = _operator(opts)
        return self._run(opts, tensors, tensors, *[(_dense.all_reduce, (t, op)) for t in tensors])

    @_collective
    def reduce(self, tensors: Any, opts: Any) -> dist.Work:
        tensor = _only(tensors)
        step = _dense.reduce, (tensor, tensor, opts.rootRank, opts.reduceOp)
        return self._run(opts, [tensor], [tensor], step)

    @_collective
    def broadcast(self, tensors: Any, opts: Any = None) -> dist.Work:
        tensor = _only(tensors)
        step = _dense.broadcast, (tensor, 0 if opts is None else opts.rootRank)
        return self._run(opts, [tensor], [tensor], step)

    @_collective
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        parts, tensor = _only(outputs), _only(inputs)
        return self._run(opts, [tensor], parts, (_dense.all_gather, (parts, tensor)))

    @_collective
    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        steps: list[Step] = [
            (_dense.all_gather, ([of_rank[index] for of_rank in outputs], tensor))
            for index, tensor in enumerate(inputs)
        ]
        return self._run(opts, inputs, [part for of_rank in outputs for part in of_rank], *steps)

    @_collective
    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._run(opts, inputs, outputs, *[(_dense.all_gather_single, p) for p in pairs])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_collective
    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        output, parts = _only(outputs), _only(inputs)
        step = _dense.reduce_scatter, (output, parts, _operator(opts))
        return self._run(opts, parts, [output], step)

    @_collective
    def reduce_scatter_single_coalesced(
        self, outputs: Any, inputs: Any, opts: Any = None
    ) -> dist.Work:
        steps: list[Step] = [
            (_dense.reduce_scatter_single, (output, tensor, _operator(opts)))
            for output, tensor in zip(outputs, inputs, strict=True)
        ]
        return self._run(opts, inputs, outputs, *steps)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_collective
    def gather(self, outputs: Any, inputs: Any, opts: Any) -> dist.Work:
        parts, tensor = outputs[0] if outputs else [], _only(inputs)
        return self._run(opts, [tensor], parts, (_dense.gather, (parts, tensor, opts.rootRank)))

    @_collective
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        step = _dense.gather_single, (output, input, opts.rootRank)
        return self._run(opts, [input], [output], step)

    @_collective
    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> dist.Work:
        output, parts = _only(outputs), inputs[0] if inputs else []
        step = _dense.scatter, (output, parts, opts.rootRank)
        return self._run(opts, [output, *parts], [output], step)

    @_collective
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: Any, input_splits: Any, opts: Any = None
    ) -> dist.Work:
        splits = list(output_splits or ()), list(input_splits or ())
        step = _dense.all_to_all_single, (output, input, *splits)
        return self._run(opts, [input], [output], step)

    @_collective
    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        return self._run(opts, inputs, outputs, (_dense.all_to_all, (outputs, inputs)))

    def barrier(self, opts: Any = None) -> dist.Work:
        """As NCCL's does, it waits for this rank's GPU, which also brings its errors out."""
        for device, group in self.session.formed_groups().items():
            if device.type == "cuda":
                group.synchronize(_devices.current_stream(device))
        return self._run(opts, [], [], (_dense.barrier, ()))

    allreduce_coalesced = allreduce
    # The names of torch's earlier releases.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single

    def _message(self, tensor: Tensor, peer: int, tag: int, is_sent: bool) -> dist.Work:
        rank = self.session.rank
        if not 0 <= peer < self.session.size or peer == rank:
            raise ValueError(f"rank {rank} of {self.session.size} has no peer {peer}")
        self.session.group(_devices.CPU).check()
        key = tensor.device, *((rank, peer) if is_sent else (peer, rank)), tag
        channel = self._channels.get(key) or self._channels.setdefault(
            key, Channel(self.session, *key)
        )
        return channel.submit(tensor)

    def send(self, tensors: Any, dst: int, tag: int) -> dist.Work:
        return self._message(_only(tensors), dst, tag, is_sent=True)

    def recv(self, tensors: Any, src: int, tag: int) -> dist.Work:
        return self._message(_only(tensors), src, tag, is_sent=False)

    def recv_anysource(self, tensors: Any, tag: int) -> NoReturn:
        raise ValueError("the symmem backend cannot receive from any source; pass src")

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def abort(self) -> None:
        for group in self.session.formed_groups().values():
            group.abort()
        for channel in self._channels.values():
            channel.abort()

    def shutdown(self) -> None:
        for sequence in self._sequences.values():
            sequence.run_until()
            sequence.close()
        for channel in self._channels.values():
            channel.close()
        self.session.close()

    # Torch keeps these in a group's backends, of which this one has none.

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:  # noqa: N802
        return NAME

    def getGroupName(self) -> str:  # noqa: N802
        return self.session.name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> Any:
        return _Capabilities

    def _get_backend_name(self) -> str:
        return NAME


def register_backend() -> None:
    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(
            NAME, lambda options, _: ProcessGroup(options), True, ["cpu", "cuda"]
        )
