"""What differs between the CPU and a GPU. On the CPU, streams and events are None."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

CPU = torch.device("cpu")

DeviceLike = torch.device | str | int


def resolve(device: DeviceLike | None) -> torch.device:
    """The device with its index filled in, as tensors report it."""
    device = torch.get_default_device() if device is None else torch.device(device)
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise ValueError(f"symmem has no memory on {device}; use 'cpu' or 'cuda'")
    if not torch.cuda.is_available():
        raise ValueError("torch sees no CUDA device; use device='cpu'")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def current_stream(device: torch.device) -> int | None:
    """As an address, which costs a tenth of what a torch.cuda.Stream does."""
    if device.index is None:
        return None
    address: int = torch._C._cuda_getCurrentRawStream(device.index)
    return address


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class SideStream:
    """Runs work beside the current stream's. On the CPU, the work just runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Urgent, so that communication does not queue behind the compute that it overlaps.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def mark_current(self) -> torch.cuda.Event | None:
        """How far the current stream has been filled."""
        if self._stream is None:
            return None
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self._device))
        return event

    @contextmanager
    def after(self, start: torch.cuda.Event | None) -> Iterator[None]:
        """Makes this stream the current one, once `start` has been reached."""
        if self._stream is None:
            yield
            return
        # A stream's block alone would end by opening a context on the thread's device, often GPU 0.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self.wait_for(start)
            yield

    def wait_for(self, event: torch.cuda.Event | None) -> None:
        """Holds the current stream until the event has been reached."""
        if event is not None:
            torch.cuda.current_stream(self._device).wait_event(event)
