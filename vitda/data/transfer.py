"""Copy to a device without waiting for it."""

import functools

import torch
from torch import Tensor

# Smaller copies take less time than changing streams does.
_OVERLAP_BYTES = 2**20


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the card's one further stream. Each new one would keep a cuBLAS workspace for good."""
    return torch.cuda.Stream(device)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a host tensor (any shape) on ``device``. On CUDA only later kernels wait for the copy."""
    if device.type != "cuda":
        return tensor.to(device)
    if tensor.nbytes < _OVERLAP_BYTES:
        return tensor.pin_memory().to(device, non_blocking=True)
    main, side = torch.cuda.current_stream(device), side_stream(device)
    with torch.cuda.stream(side):
        copy = tensor.pin_memory().to(device, non_blocking=True)
    main.wait_stream(side)
    copy.record_stream(main)
    return copy
