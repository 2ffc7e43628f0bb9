"""What symmem keeps for each of torch's process groups, for as long as that lives."""

import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store as TorchStore
from torch._C._distributed_c10d import _register_process_group, _resolve_process_group
from torch.distributed import distributed_c10d as c10d
from torch.distributed.constants import default_pg_nccl_timeout, default_pg_timeout

from symmem import Error, _core, _torch_ops
from symmem.torch import _devices, _failures, _hosts, _memory, _nccl

if TYPE_CHECKING:
    from symmem.torch._pairs import Pair

GroupLike = dist.ProcessGroup | str

# On the CPU the process-group backend has a lane of its own.
CPU_LANES = 2
# A call takes one of torch's threads for each so many bytes; 0 leaves it to the library.
CPU_GRAIN_BYTES = 0


class Store:
    """Torch's store, whose own `get` would wait."""

    def __init__(self, store: TorchStore) -> None:
        self._store = store
        #: A group that notices a death while the ranks meet, and their numbers in it.
        self._symmem_parent: tuple[_core.Group, list[int]] | None = None
        #: What SYMMEM_TEAMS goes by.
        self._symmem_world_rank: int | None = None
        #: Called once the ranks have met on one host; gives an ncclComm_t, or 0.
        self._symmem_lend_communicator: Callable[[], int] | None = None
        #: The pool for a group on the CPU.
        self._symmem_threads: object = None

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _open_engine(self, job: str, rank: int, size: int, timeout: float) -> _hosts.GlooEngine:
        """Called for a group of CPU tensors that turns out to span hosts."""
        return _hosts.GlooEngine(self._store, job, rank, size, timeout)


class Session:
    """A torch group's symmem groups, one for each device, formed at first use."""

    def __init__(
        self,
        name: str,
        store: TorchStore,
        rank: int,
        size: int,
        timeout: timedelta | None,
        global_ranks: list[int],
    ) -> None:
        self.name = name
        self.aliases: list[str] = []
        self.store = Store(store)
        self.rank = rank
        self.size = size
        self._global_ranks = global_ranks
        # Torch fills in a default, which should not hide SYMMEM_TIMEOUT.
        is_default = timeout in (default_pg_timeout, default_pg_nccl_timeout)
        self.timeout = None if is_default and os.environ.get("SYMMEM_TIMEOUT") else timeout
        self.is_closed = self.is_suspended = False
        #: The process-group backend's, by device and peer.
        self.pairs: dict[tuple[torch.device, int], Pair] = {}
        #: Workspaces, exchanges and the like, which go with the groups.
        self.cache: dict[tuple[object, ...], Any] = {}
        self.lent_communicators: dict[torch.device, int] = {}
        self._torchs_communicators: dict[torch.device, int] = {}
        self._groups: dict[torch.device, _core.Group] = {}
        self._pad_bytes: dict[torch.device, int] = {}
        self._replaced: list[_core.Group] = []
        self._lock = threading.RLock()

    def group(self, device: torch.device) -> _core.Group:
        """Collective the first time for a device."""
        return self._groups.get(device) or self._form(device)

    def group_for_rendezvous(self, device: torch.device) -> _core.Group:
        """A group has one size of signal pad, so a new size needs a new group."""
        self.check_is_awake()
        self.check_communicator(device)
        with self._lock:
            if self._pad_bytes.get(device) not in (None, _memory.get_signal_pad_size()):
                self._replaced.append(self._groups.pop(device))
                self._pad_bytes.pop(device)
                self._forget_natively()
        return self.group(device)

    def check_communicator(self, device: torch.device) -> None:
        """Before a step that may call NCCL. Torch frees a communicator that has failed."""
        if address := self._torchs_communicators.get(device):
            backend = _nccl.backend_of(process_group_of(self.name), device)
            if _nccl.communicator_of(backend, device) != address:
                raise RuntimeError("torch has aborted the group's communicator; make a new group")

    def _borrow_communicator(self, device: torch.device) -> int:
        """Windows on torch's communicator give its collectives NCCL's symmetric kernels."""
        backend = _nccl.backend_of(process_group_of(self.name), device)
        if backend is None or not _nccl.is_shared_with_torch():
            return 0
        address = self._torchs_communicators[device] = _nccl.start(backend, device)
        return address

    def formed_groups(self) -> dict[torch.device, _core.Group]:
        return dict(self._groups)

    def common_groups(self) -> list[_core.Group]:
        """With those that old handles still use. In the same order on every rank."""
        return [*self._groups.values(), *self._replaced]

    def check_is_awake(self) -> None:
        if self.is_suspended:
            raise Error("the group is suspended; call resume() on every rank first", "unavailable")

    def side_stream(self, device: torch.device) -> _devices.SideStream:
        key = ("side stream", device)
        stream: _devices.SideStream = self.cache.get(key) or self.cache.setdefault(
            key, _devices.SideStream(device)
        )
        return stream

    def _watchful_store(self) -> Store:
        store = Store(self.store._store)
        if self._global_ranks:
            store._symmem_world_rank = self._global_ranks[self.rank]
        if self._global_ranks and (default := dist.group.WORLD) is not None:
            world = _backends_session(default) or _sessions.get(default.group_name)
            for group in world.formed_groups().values() if world else ():
                store._symmem_parent = group, self._global_ranks
        return store

    def _form(self, device: torch.device) -> _core.Group:
        with self._lock:
            if self.is_closed:
                raise ValueError(f"the process group {self.name!r} is destroyed; make a new one")
            if device not in self._groups:
                self.check_is_awake()
                if _devices.is_capturing(device):
                    raise RuntimeError(
                        "the ranks must meet before a graph is captured; run the code once first"
                    )
                self._pad_bytes[device] = _memory.get_signal_pad_size()
                backend = _memory.pool_for(_devices.resolve(device)).backend
                store = self._watchful_store()
                if backend == "nccl" and device not in self.lent_communicators:
                    store._symmem_lend_communicator = functools.partial(
                        self._borrow_communicator, device
                    )
                if device.type == "cpu":
                    # Room for a later torch.set_num_threads(), up to the rank's share of the CPUs.
                    most = max(torch.get_num_threads(), (os.cpu_count() or 1) // self.size)
                    store._symmem_threads = _torch_ops.lend_threads(most, CPU_GRAIN_BYTES)
                self._groups[device] = _core.Group.from_store(
                    store,
                    self.rank,
                    self.size,
                    device=device,
                    # Only then may the group go through NCCL where its GPUs cannot map each other.
                    backend="auto" if _memory.is_automatic(device, backend) else backend,
                    timeout=self.timeout,
                    lanes=CPU_LANES if device.type == "cpu" else 1,
                    signal_pad_bytes=self._pad_bytes[device],
                    name=f"torch/{device.type}",
                    nccl_communicator=self.lent_communicators.get(device, 0),
                    on_failure=_failures.notify,
                )
                _failures.groups.add(self._groups[device])
                # A group across hosts keeps the store, which must keep no other group alive.
                store._symmem_parent = store._symmem_lend_communicator = None
                _memory.started_backends.add(backend)
            return self._groups[device]

    def _forget_natively(self) -> None:
        for name in (self.name, *self.aliases):
            _torch_ops.forget_group(name)

    def close_groups(self) -> None:
        groups = self.common_groups()
        self._groups, self._pad_bytes, self._replaced, self.cache = {}, {}, [], {}
        self._forget_natively()
        _failures.groups.difference_update(groups)
        for group in groups:
            group.close()

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self.pairs = {}  # They refer to this, and their backend closes them.
        for name in (self.name, *self.aliases):
            if _sessions.get(name) is self:
                del _sessions[name]
        self.close_groups()


class _Ranks(dict[int, int]):
    """A group's entry in torch's tables. Torch drops it with the group, which has no other hook."""


_sessions: dict[str, Session] = {}
_sessions_lock = threading.Lock()
_adopted: weakref.WeakKeyDictionary[dist.ProcessGroup, Session] = weakref.WeakKeyDictionary()
_unlisted_numbers = itertools.count()


def _renew_lock_after_fork() -> None:
    global _sessions_lock
    _sessions_lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock_after_fork)


def _backends_session(group: dist.ProcessGroup) -> Session | None:
    """That of the group's symmem backend, which TORCH_DISTRIBUTED_DEBUG may have wrapped."""
    for backend in (group, *map(group._get_backend, group._device_types)):
        session = getattr(getattr(backend, "wrapped_pg", backend), "session", None)
        if isinstance(session, Session):
            return session
    return None


def _timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if (timeout := getattr(options, "_timeout", None)) is not None:
            assert isinstance(timeout, timedelta)
            return timeout
    return None


def process_group_of(group: GroupLike) -> dist.ProcessGroup:
    if isinstance(group, dist.ProcessGroup):
        return group
    if not isinstance(group, str):
        raise TypeError(f"the group must be a ProcessGroup or its name, not {group!r}")
    try:
        found: dist.ProcessGroup = _resolve_process_group(c10d.GroupName(group))
    except RuntimeError:
        raise ValueError(
            f"no process group is named {group!r}; call init_process_group() first, "
            "and pass a group or its group_name. A group that you built yourself "
            "has a name once it has been passed to symmem.torch.get_group()"
        ) from None
    return found


def _start(name: str) -> Session:
    group = process_group_of(name)
    session: Session = _backends_session(group) or Session(
        name,
        group.get_group_store(),
        group.rank(),
        group.size(),
        _timeout_of(group),
        list(c10d._world.pg_group_ranks.get(group, ())),
    )
    owner: object = group
    if group in c10d._world.pg_group_ranks:
        owner = c10d._world.pg_group_ranks[group] = _Ranks(c10d._world.pg_group_ranks[group])
    weakref.finalize(owner, session.close)
    return session


def name_of(group: GroupLike) -> str:
    """The name by which operations find the group."""
    if isinstance(group, str):
        return group
    name = process_group_of(group).group_name
    if group in c10d._world.pg_map:
        return name
    with _sessions_lock:
        return _adopt(group)


def _adopt(group: dist.ProcessGroup) -> str:
    """For a group that was built by hand, as serving engines do to change their ranks."""
    name: str = group.group_name
    if not _is_named(group, name):
        # Torch describes each group that it makes, and drops its name when it is destroyed.
        if group.group_desc or group in _adopted:
            raise ValueError(f"the process group {name!r} is destroyed; pass a live one")
        name = name or f"unlisted:{next(_unlisted_numbers)}"
        group._set_group_name(c10d.GroupName(name))
        _register_process_group(c10d.GroupName(name), group)
    if group not in _adopted:
        for earlier in [each for each in _adopted if each.group_name == name]:
            _adopted[earlier].close()
        _adopted[group] = _sessions.get(name) or _sessions.setdefault(name, _start(name))
    return name


def add_alias(group: GroupLike, alias: str) -> None:
    """A second name. Torch numbers its groups, which will not do in code cached across runs."""
    session = _sessions[alias] = session_of(group)
    session.aliases.append(alias)


def session_of(group: GroupLike) -> Session:
    name = group if isinstance(group, str) else name_of(group)
    session = _sessions.get(name)
    if session is None:
        with _sessions_lock:
            session = _sessions.get(name) or _sessions.setdefault(name, _start(name))
    return session


def _is_named(group: dist.ProcessGroup, name: str) -> bool:
    with contextlib.suppress(ValueError):
        return process_group_of(name) is group
    return False


def group_by_ordinal(name: str, ordinal: int) -> _core.Group:
    """For the native kernels, which know a CUDA ordinal, or -1 for the CPU."""
    return session_of(name).group(_devices.CPU if ordinal < 0 else torch.device("cuda", ordinal))
