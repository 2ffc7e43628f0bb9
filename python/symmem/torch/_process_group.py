"""The backend "symmem" of torch.distributed."""

# The methods have the forms that c10d calls, and not the base classes' shorthands.
# mypy: disable-error-code="override, misc"

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from symmem import Error
from symmem.torch._backend_methods import NAME, BackendMethods
from symmem.torch._session import Session

_DEVICES = ["cpu", "cuda"]


class Backend(BackendMethods, c10d.Backend):
    """What torch's own ProcessGroup dispatches to."""

    supports_splitting = supports_shrinking = True

    def __init__(self, session: Session, global_ranks: list[int] | None) -> None:
        """`global_ranks` is None if they are not known."""
        c10d.Backend.__init__(self, session.rank, session.size)
        self._global_ranks = global_ranks
        BackendMethods.__init__(self, session)

    @property
    def options(self) -> Any:
        options: Any = c10d.Backend.Options(NAME)
        options._timeout = self._timeout or self.session.timeout or options._timeout
        options.group_name = self.session.name
        options.global_ranks_in_group = self._global_ranks or []
        return options

    def _set_group_uid(self, name: str) -> None:
        self.session.name = name
        super()._set_group_uid(name)

    def split(self, store: c10d.Store, ranks: list[int], opts: Any) -> "Backend | None":
        if self.session.rank not in ranks:
            return None
        parents = self._global_ranks
        global_ranks = None if parents is None else [parents[rank] for rank in ranks]
        rank = ranks.index(self.session.rank)
        session = Session(
            opts.group_name, store, rank, len(ranks), opts._timeout, global_ranks or []
        )
        return Backend(session, global_ranks)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks that are not in a new group have no part in forming it."""

    def shrink(self, excluded: list[int], flags: int = 0, opts: Any = None) -> "Backend":
        """The others meet through the store, so the group may have failed."""
        old = self.session
        ranks = [rank for rank in range(old.size) if rank not in excluded]
        store = c10d.PrefixStore(f"without {excluded}", old.store._store)
        timeout = self._timeout or old.timeout if opts is None else opts._timeout
        return Backend(Session("", store, ranks.index(old.rank), len(ranks), timeout, []), None)

    def get_error(self) -> Any:
        try:
            for group in self._groups():
                group.check()
        except Error as error:
            names = {"timeout": "TIMEOUT", "peer_lost": "REMOTE_ERROR"}
            return getattr(c10d.ErrorType, names.get(error.code, "COMM_ERROR"))
        return c10d.ErrorType.SUCCESS


class _NamedGroup(dist.ProcessGroup):
    """Torch's own group, but for its name, which DDP logs and which would be "custom"."""

    def __init__(self, like: dist.ProcessGroup, backend: Backend) -> None:
        super().__init__(like.get_group_store(), backend.rank(), backend.size())
        self.bound_device_id = like.bound_device_id
        self._set_default_backend(self.BackendType.CUSTOM)
        for device in _DEVICES:
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, backend)

    def getBackendName(self) -> str:  # noqa: N802
        return NAME


@functools.cache
def _pass_lazy_views_on() -> torch.library.Library:
    """Torch would give a backend a copy of a negated or conjugated output, and drop the result.

    Other backends get what they did. The registrations last as long as their library does.
    """
    library = torch.library.Library("c10d", "IMPL")

    def register(op: Any, key: Any) -> None:
        torchs = torch.library.get_kernel(op, key)
        place = [argument.name for argument in op._schema.arguments].index("process_group")

        def kernel(keys: Any, *args: Any) -> Any:
            group = dist.ProcessGroup.unbox(args[place])
            first = torch.utils._pytree.tree_leaves(args[:place])[0]
            if not isinstance(group._get_backend(first.device), Backend):
                return torchs.call_boxed(keys, *args)
            return op.redispatch(keys.remove(key), *args)

        library.impl(op, kernel, key.name, with_keyset=True)

    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and name.endswith("_") and "barrier" not in name:
            for key in (torch.DispatchKey.Negative, torch.DispatchKey.Conjugate):
                register(getattr(torch.ops.c10d, name.removeprefix("c10d::")).default, key)
    return library


def _in_any_form(method: Callable[..., Any], options: Callable[[], Any], arity: int) -> Any:
    """With no dispatcher in between, callers may leave out the options and a list's brackets."""
    takes_lists = not method.__name__.endswith("_single")

    @functools.wraps(method)
    def call(self: "ProcessGroup", *args: Any, opts: Any = None) -> Any:
        operands, given = args[:arity], args[arity] if len(args) > arity else opts
        if takes_lists and not (arity == 1 and type(operands[0]) is list):
            operands = tuple([each] if isinstance(each, Tensor) else each for each in operands)
        try:
            return method(self, *operands, given or options())
        except Error:
            raise
        except ValueError:
            self._count_foreign_device(operands)
            raise

    return call


class ProcessGroup(BackendMethods, dist.ProcessGroup):
    """For a torch whose Backend cannot be subclassed. Calls then go around the dispatcher."""

    supports_coalescing = supports_splitting = False

    def __init__(self, session: Session) -> None:
        dist.ProcessGroup.__init__(self, session.rank, session.size)
        self._description = "undefined"
        BackendMethods.__init__(self, session)

    allreduce = _in_any_form(BackendMethods.allreduce, c10d.AllreduceOptions, 1)
    allreduce_coalesced = allreduce
    reduce = _in_any_form(BackendMethods.reduce, c10d.ReduceOptions, 1)
    broadcast = _in_any_form(BackendMethods.broadcast, c10d.BroadcastOptions, 1)
    allgather = _in_any_form(BackendMethods.allgather, c10d.AllgatherOptions, 2)
    allgather_coalesced = _in_any_form(BackendMethods.allgather_coalesced, c10d.AllgatherOptions, 2)
    _allgather_base = _in_any_form(BackendMethods.all_gather_single, c10d.AllgatherOptions, 2)
    allgather_into_tensor_coalesced = _in_any_form(
        BackendMethods.all_gather_single_coalesced, c10d.AllgatherOptions, 2
    )
    reduce_scatter = _in_any_form(BackendMethods.reduce_scatter, c10d.ReduceScatterOptions, 2)
    _reduce_scatter_base = _in_any_form(
        BackendMethods.reduce_scatter_single, c10d.ReduceScatterOptions, 2
    )
    reduce_scatter_tensor_coalesced = _in_any_form(
        BackendMethods.reduce_scatter_single_coalesced, c10d.ReduceScatterOptions, 2
    )
    gather = _in_any_form(BackendMethods.gather, c10d.GatherOptions, 2)
    scatter = _in_any_form(BackendMethods.scatter, c10d.ScatterOptions, 2)
    alltoall_base = _in_any_form(BackendMethods.all_to_all_single, c10d.AllToAllOptions, 4)
    alltoall = _in_any_form(BackendMethods.alltoall, c10d.AllToAllOptions, 2)
    # Torch's later names, for the releases in between.
    all_gather_single, all_to_all_single = _allgather_base, alltoall_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    barrier = _in_any_form(BackendMethods.barrier, c10d.BarrierOptions, 0)

    def _count_foreign_device(self, operands: tuple[Any, ...]) -> None:
        """A call on a device that has no group: the peers may be making it on any."""
        first = operands[0] if operands else None
        while isinstance(first, list) and first:
            first = first[0]
        if isinstance(first, Tensor) and first.device.type not in ("cpu", "cuda"):
            for device in self.session.formed_groups():
                self._lane(device).count_rejection()

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self.end_coalescing()

    # Torch keeps these in a group's backends, of which this one has none.

    def get_group_store(self) -> Any:
        return self.session.store._store

    def getGroupName(self) -> str:  # noqa: N802
        return self.session.name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _get_backend_name(self) -> str:
        return NAME

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False


def _create(options: Any, _: object) -> Backend | dist.ProcessGroup:
    ranks, size = options.global_ranks_in_group, options.group_size
    session = Session(
        options.group_id, options.store, options.group_rank, size, options.timeout, ranks
    )
    # A torch that binds this can call all of a Python Backend's methods.
    if not hasattr(c10d.Backend, "all_gather_single_coalesced"):
        return ProcessGroup(session)
    _pass_lazy_views_on()
    backend = Backend(session, ranks or list(range(size)))
    # A group would replace the other backends of a mixed string, which the options do not show.
    is_alone = sys._getframe(1).f_locals.get("backend") == NAME
    return _NamedGroup(options.process_group, backend) if is_alone else backend


def register_backend() -> None:
    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(NAME, _create, True, _DEVICES)
