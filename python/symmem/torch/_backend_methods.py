"""The methods of the process-group backend, in the forms that c10d calls a Backend with."""

import contextlib
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler
from torch.distributed import distributed_c10d
from torch.distributed.constants import default_pg_timeout

from symmem import Error, _core
from symmem.torch import _collectives, _devices, _failures, _mem_pool, _suspension
from symmem.torch._collectives import Lane
from symmem.torch._monitored_barrier import monitored_barrier
from symmem.torch._pairs import Pair
from symmem.torch._session import Session
from symmem.torch._work import FINISHED, MessageWork, Request, Together, Work

NAME = "symmem"

#: Seconds that a rank which leaves in good order gives the calls that it has not waited for.
_LINGER = 0.5


def _is_set(timeout: timedelta | None) -> bool:
    return timeout is not None and timeout.days >= 0  # Torch's "unset" is -1 ms.


def _as_given(tensor: Tensor, caller: FrameType | None) -> Tensor:
    """dist.broadcast passes fp8 on as bytes, which would hide that the ranks' types differ.

    The caller's own tensor is left only among the arguments of that function's wrapper.
    """
    if caller is None or caller.f_back is None or caller.f_code.co_name != "broadcast":
        return tensor
    if caller.f_globals is not vars(distributed_c10d):
        return tensor
    wrapper = caller.f_back.f_locals
    given = (*wrapper.get("args", ()), wrapper.get("kwargs", {}).get("tensor"))[0]
    is_same = (
        isinstance(given, Tensor)
        and given.itemsize == 1
        and given.is_set_to(tensor.view(given.dtype))
    )
    return given if is_same else tensor


class BackendMethods:
    """Torch's collectives and messages, on CPU and CUDA tensors."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._timeout: timedelta | None = None
        self._lanes: dict[torch.device, Lane] = {}
        self._pairs = session.pairs
        # Threads that share a process group take turns, apart on a GPU and on the CPU.
        self._turns = threading.RLock(), threading.RLock()
        self._coalesced: list[Work] | None = None
        self._collectives = self._monitored_barriers = 0
        # From here on, a rank that dies is noticed.
        session.group(_devices.CPU)

    def _lane(self, device: torch.device) -> Lane:
        """On the CPU, torch.ops.symmem has lane 0, and need not keep order with these calls."""
        group, lane = self.session.group(device), self._lanes.get(device)
        if lane is None or lane.group is not group:
            options = {"lane": int(device.type == "cpu"), "timeout": self._timeout}
            lane = self._lanes[device] = Lane(group, device, options)
        return lane

    def _run(
        self,
        name: str,
        opts: Any,
        like: list[Tensor],
        results: list[Tensor],
        function: Callable[..., None],
        *arguments: Any,
    ) -> dist.Work:
        """`like` are on the call's device."""
        if profiler._is_profiler_enabled and name:
            with torch._C._profiler._RecordFunctionFast(f"{NAME}:{name}", like):
                return self._run("", opts, like, results, function, *arguments)
        device = like[0].device if like else _devices.CPU
        lane = self._lane(device)
        if (timeout := opts.timeout).days >= 0:
            lane = Lane(lane.group, device, lane.options | {"timeout": timeout})
        self._collectives += 1
        is_async, is_sparse = opts.asyncOp, function is _collectives.all_reduce_sparse
        if is_async and not is_sparse and device.index is None:
            request = _core.start(function, lane, *arguments)
            return self._issued(Work(request, results, self.session, device))
        with self._turns[device.index is None]:
            if is_sparse or (not is_async and len(like) <= 1):
                function(lane, *arguments)
                return Work(None, results, self.session, device) if is_async else FINISHED
            # Also for a blocking call of several steps, none of which may run if one is refused.
            work = Work(_core.start(function, lane, *arguments), results, self.session, device)
        if is_async:
            return self._issued(work)
        work.wait()
        return FINISHED

    def _issued(self, work: Work) -> Work:
        if self._coalesced is None:
            return work
        self._coalesced.append(work)
        return Work(None, work.result(), self.session, work._device)

    def allreduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        is_dense = not tensors or tensors[0].layout is torch.strided
        function = _collectives.all_reduce if is_dense else _collectives.all_reduce_sparse
        return self._run("all_reduce", opts, tensors, tensors, function, tensors, opts.reduceOp)

    allreduce_coalesced = allreduce_sparse = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        call = _collectives.reduce, tensors, opts.rootRank, opts.reduceOp
        return self._run("reduce", opts, tensors, tensors, *call)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        if len(tensors) == 1 and tensors[0].dtype is torch.uint8:
            tensors = [_as_given(tensors[0], sys._getframe().f_back)]
        call = _collectives.broadcast, tensors, opts.rootRank
        return self._run("broadcast", opts, tensors, tensors, *call)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        call = _collectives.all_gather, outputs, inputs
        return self._run("all_gather", opts, inputs, _flat(outputs), *call)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> dist.Work:
        call = _collectives.all_gather_coalesced, outputs, inputs
        return self._run("all_gather", opts, inputs, _flat(outputs), *call)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> dist.Work:
        call = _collectives.all_gather_single, outputs, inputs
        return self._run("all_gather", opts, inputs, outputs, *call)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        call = _collectives.all_gather_single, [output], [input]
        return self._run("all_gather", opts, [input], [output], *call)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
    ) -> dist.Work:
        call = _collectives.reduce_scatter, outputs, inputs, opts.reduceOp
        return self._run("reduce_scatter", opts, outputs, outputs, *call)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> dist.Work:
        call = _collectives.reduce_scatter_single, outputs, inputs, opts.reduceOp
        return self._run("reduce_scatter", opts, inputs, outputs, *call)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        call = _collectives.reduce_scatter_single, [output], [input], opts.reduceOp
        return self._run("reduce_scatter", opts, [input], [output], *call)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        call = _collectives.gather, outputs, inputs, opts.rootRank
        return self._run("gather", opts, inputs, _flat(outputs), *call)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        call = _collectives.gather_single, output, input, opts.rootRank
        return self._run("gather", opts, [input], [output], *call)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> dist.Work:
        call = _collectives.scatter, outputs, inputs, opts.rootRank
        return self._run("scatter", opts, outputs, outputs, *call)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any,
    ) -> dist.Work:
        call = _collectives.all_to_all_single, output, input, output_splits, input_splits
        return self._run("all_to_all", opts, [input], [output], *call)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> dist.Work:
        call = _collectives.all_to_all, outputs, inputs
        return self._run("all_to_all", opts, inputs, outputs, *call)

    def barrier(self, opts: Any) -> dist.Work:
        """As NCCL's does, it waits for this rank's GPU, which also brings its errors out."""
        for device, group in self.session.formed_groups().items():
            if device.type == "cuda":
                group.synchronize(_devices.current_stream(device))
        for (device, _), pair in self._pairs.items():
            if pair.group is not None:
                with pair.naming_ranks():
                    pair.group.synchronize(_devices.current_stream(device))
        return self._run("barrier", opts, [], [], _collectives.barrier)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        timeout = opts if isinstance(opts, timedelta) else opts.timeout
        if not _is_set(timeout):
            timeout = self._timeout or self.session.timeout or default_pg_timeout
        self._monitored_barriers += 1
        group = self.session.group(_devices.CPU)
        monitored_barrier(group, self._monitored_barriers, timeout, wait_all_ranks)

    def _message(
        self,
        name: str,
        kind: type[Work],
        operation: Callable[..., object],
        tensors: list[Tensor],
        peer: int | None,
        tag: int,
    ) -> Work:
        if profiler._is_profiler_enabled and name:
            with torch._C._profiler._RecordFunctionFast(f"{NAME}:{name}", tensors):
                return self._message("", kind, operation, tensors, peer, tag)
        if len(tensors) != 1:
            raise ValueError(f"a message is one tensor, not {len(tensors)}")
        device = tensors[0].device
        request: Request
        if device.index is None:
            lane = self._lane(device)
            request = _core.start(operation, lane.group, tensors[0], peer, tag=tag, **lane.options)
        else:
            request = self._pair(device, peer).start(operation, tensors[0], tag, self._timeout)
        return self._issued(kind(request, tensors, self.session, device))

    def _pair(self, device: torch.device, peer: int | None) -> Pair:
        if peer is None:
            raise ValueError("a GPU cannot receive from any source; pass src")
        self.session.group(_devices.CPU).check()
        if (device, peer) not in self._pairs:
            self.session.check_is_awake()
            if not 0 <= peer < self.session.size:
                raise ValueError(f"a group of {self.session.size} has no rank {peer}")
            self._pairs[device, peer] = Pair(self.session, _devices.resolve(device), peer)
        return self._pairs[device, peer]

    def send(self, tensors: list[Tensor], dst: int, tag: int) -> Work:
        return self._message("send", MessageWork, _core.send, tensors, dst, tag)

    def recv(self, tensors: list[Tensor], src: int, tag: int) -> Work:
        return self._message("recv", MessageWork, _core.receive, tensors, src, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._message("recvAnySource", MessageWork, _core.receive, tensors, None, tag)

    def start_coalescing(self) -> None:
        """Requests advance together as it is, so this only collects them."""
        self._coalesced = []

    def end_coalescing(self) -> Work:
        works, self._coalesced = self._coalesced or [], None
        requests = Together([work._request for work in works if work._request is not None])
        device = works[0]._device if works else _devices.CPU
        return Work(requests, _flat([work.result() for work in works]), self.session, device)

    @property
    def mem_allocator(self) -> Any:
        return _mem_pool.get_mempool_allocator("cuda")

    def register_mem_pool(self, pool: torch.cuda.MemPool, symm: bool = False) -> None:
        _mem_pool.register_mem_pool(pool, self.session.name, "symmetric" if symm else "local")

    def deregister_mem_pool(self, pool: torch.cuda.MemPool) -> None:
        _mem_pool.deregister_mem_pool(pool, self.session.name)

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Nothing: a device's group forms at first use, after any set_backend()."""

    def getBackendName(self) -> str:  # noqa: N802
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self._lanes.clear()

    def _groups(self) -> list[_core.Group]:
        pairs = [pair.group for pair in self._pairs.values() if pair.group is not None]
        return [*pairs, *self.session.formed_groups().values()]

    def suspend(self) -> None:
        """With NCCL it leaves tensors alone, so here they keep their contents."""
        _suspension.suspend_session(self.session, keep_contents=True)

    def resume(self) -> None:
        _suspension.resume_session(self.session)

    def abort(self) -> None:
        for group in self._groups():
            group.abort()

    def shutdown(self) -> None:
        """What is still pending is cancelled: at once, if an exception is being handled."""
        if sys.exc_info()[0] is None:
            for pair in self._pairs.values():
                pair.is_settled.wait(_LINGER)
            for group in self._groups():
                _core._linger(group, _LINGER)
        self._lanes.clear()
        self.session.close()
        for group in self._groups():
            _failures.groups.discard(group)
            with contextlib.suppress(Error):
                group.close()


def _flat(lists: list[list[Tensor]]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]
