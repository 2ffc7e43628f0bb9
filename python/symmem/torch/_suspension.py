"""Suspending all the groups behind one of torch's."""

import array
from collections.abc import Callable

from symmem import Error, _core
from symmem.torch import _devices
from symmem.torch._session import GroupLike, Session, session_of

#: Seconds for a pair to form, once both of its ranks have arrived.
_TIME_FOR_PAIRS = 10


def suspend(group: GroupLike, *, keep_contents: bool = False) -> None:
    """Collective. Gives back the group's scratch and the memory of its symmetric tensors.

    A tensor that other groups share goes with the last of them. Until resume(), calls on the group
    raise, and nothing may touch those tensors. Their values are lost unless `keep_contents`.
    """
    suspend_session(session_of(group), keep_contents=keep_contents)


def resume(group: GroupLike) -> None:
    """Collective. Every tensor, handle and graph works again. If it raises, all can try again."""
    resume_session(session_of(group))


def suspend_session(session: Session, *, keep_contents: bool) -> None:
    def suspend_groups(*, on_cpu: bool) -> None:
        for group in session.common_groups():
            if (group.device == "cpu") == on_cpu:
                group.suspend(keep_contents=keep_contents)

    suspend_groups(on_cpu=False)
    _on_pairs(session, "suspend", _core.Group.suspend)
    suspend_groups(on_cpu=True)
    session.is_suspended = True


def resume_session(session: Session) -> None:
    for group in session.common_groups():
        group.resume()
    _on_pairs(session, "resume", _core.Group.resume)
    session.is_suspended = False


def _on_pairs(session: Session, name: str, action: Callable[[_core.Group], None]) -> None:
    """Raises on all ranks if it fails on any pair. They learn that through the CPU's group."""
    everyone = session.formed_groups().get(_devices.CPU)
    if everyone is None or everyone.is_suspended:
        return
    _core.barrier(everyone)
    failure: Error | None = None
    # By peer, so that no ranks wait for each other in a circle.
    for pair in sorted(session.pairs.values(), key=lambda pair: pair.peer):
        try:
            if not pair.is_settled.wait(_TIME_FOR_PAIRS):
                advice = f"a message with rank {pair.peer} is still in flight; wait for it first"
                raise Error(f"{name}: {advice}", "unavailable", session.rank)
            if pair.group is not None:
                with pair.naming_ranks():
                    action(pair.group)
        except Error as error:
            failure = failure or error
    verdicts = array.array("i", [session.rank if failure else -1])
    _core.all_reduce(everyone, verdicts, op="max")
    if (rank := verdicts[0]) >= 0:
        advice = "see that rank's error, and try again"
        raise failure or Error(f"{name} failed on rank {rank}; {advice}", "unavailable", rank)
