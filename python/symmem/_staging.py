"""Dense copies of torch's tensors on a GPU, for the extension. See native/staging.hpp."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def _stream_at(address: int, device: torch.device) -> torch.cuda.Stream:
    # Torch takes the address 0 for none.
    if address == 0:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(address, device)


@contextlib.contextmanager
def _on(stream: int, device: torch.device) -> Iterator[None]:
    """Autograd sees none of it, and inference tensors can be written."""
    # A stream's block alone would end by opening a context on the thread's device, often GPU 0.
    own_device = torch.cuda.device(device)
    with torch.inference_mode(), own_device, torch.cuda.stream(_stream_at(stream, device)):
        yield


def _parts(copy: Tensor, tensors: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """`data` has a version of its own, so writing through it leaves the tensor's alone."""
    parts = copy.split([tensor.numel() for tensor in tensors])
    for part, tensor in zip(parts, tensors, strict=True):
        yield part.view(tensor.shape), tensor.data


def allocate(tensors: list[Tensor], stream: int) -> Tensor:
    count, device = sum(tensor.numel() for tensor in tensors), tensors[0].device
    with _on(stream, device):
        return torch.empty(count, dtype=tensors[0].dtype, device=device)


def gather(copy: Tensor, tensors: list[Tensor], stream: int) -> None:
    with _on(stream, copy.device):
        for part, tensor in _parts(copy, tensors):
            part.copy_(tensor)


def scatter(copy: Tensor, tensors: list[Tensor], stream: int) -> None:
    with _on(stream, copy.device):
        for part, tensor in _parts(copy, tensors):
            tensor.copy_(part)


def keep_for(copy: Tensor, tensors: list[Tensor], stream: int) -> None:
    copy.record_stream(_stream_at(stream, copy.device))
