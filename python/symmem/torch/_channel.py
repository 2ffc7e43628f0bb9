"""Messages of the process-group backend."""

import torch
from torch import Tensor

from symmem import Error, _core
from symmem.torch import _dense, _devices
from symmem.torch._session import Session, Store
from symmem.torch._work import Sequence, Work


class _WatchfulStore(Store):
    """Until a pair has formed, only the whole group can tell that one of the two has died."""

    def __init__(self, session: Session) -> None:
        super().__init__(session.store._store)
        self._whole = session.group(_devices.CPU)

    def get(self, key: str) -> str | None:
        self._whole.check()
        return super().get(key)


class Channel:
    """Messages from one rank to another with one tag. No other call can hold them up."""

    def __init__(
        self, session: Session, device: torch.device, sender: int, receiver: int, tag: int
    ) -> None:
        self._session = session
        self._ranks = sender, receiver
        self._name = f"torch/{device.type}/{sender}/{receiver}/{tag}"
        self._is_sender = session.rank == sender
        self._sequence = Sequence(device)
        self._pair: _core.Group | None = None

    def _form(self) -> _core.Group:
        device = self._sequence.device
        return _core.Group.from_store(
            _WatchfulStore(self._session),
            int(not self._is_sender),
            2,
            device=device,
            # Whatever the session's backend is, a pair can form this one alone.
            backend="cuda" if device.type == "cuda" else "host",
            timeout=self._session.timeout,
            name=self._name,
        )

    def _transfer(self, tensor: Tensor) -> None:
        try:
            self._pair = self._pair or self._form()
            (_dense.send if self._is_sender else _dense.receive)(
                _dense.Lane(self._pair, {}), tensor
            )
        except Error as error:
            self._session.group(_devices.CPU).check()
            sender, receiver = self._ranks
            raise Error(
                f"a message from rank {sender} to rank {receiver}, here called 0 and 1: {error}",
                error.code,
                None if error.rank is None else self._ranks[error.rank],
            ) from None

    def submit(self, tensor: Tensor) -> Work:
        work = self._sequence.submit(lambda: self._transfer(tensor), [], [tensor])
        self._sequence.run_in_background()
        return work

    def abort(self) -> None:
        if self._pair is not None:
            self._pair.abort()

    def close(self) -> None:
        """What has been sent still arrives."""
        if self._is_sender:
            self._sequence.run_until()
        self._sequence.close()
        if self._pair is not None:
            self._pair.close()
