"""Replay a module's two passes as CUDA graphs, since launching its kernels takes longer than running them."""

import random
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..data.transfer import side_stream

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_post_accumulate_grad_hooks",
)


class NotReplayableError(RuntimeError):
    """A graph would skip something that the pass does, or not fit."""


class GraphedPass:
    """Records ``run``, which computes with ``module``, for inputs shaped like ``example``.

    Unlike with ``make_graphed_callables``, the weights' gradients bypass autograd, which would spend host
    time on each.

    Raises:
        NotReplayableError: Before any recording, since torch doesn't recover from one that breaks off.
    """

    def __init__(self, module: nn.Module, run: Callable[[Tensor], Tensor], example: Tensor) -> None:
        parts = (*module.modules(), *module.parameters())
        if any(getattr(part, hooks, None) for part in parts for hooks in _HOOKS):
            raise NotReplayableError("the backbone has hooks")
        self._input, stream = example.clone(), side_stream(example.device)
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                _rehearse(lambda: run(self._input).sum().backward())
            module.zero_grad()
            with torch.cuda.graph(self._forward, stream=stream, capture_error_mode="thread_local"):
                output = run(self._input)
            self._output, self._gradient = output.detach(), torch.empty_like(output)
            with torch.cuda.graph(self._backward, self._forward.pool(), stream, "thread_local"):
                output.backward(self._gradient)
            self._weight_gradients = [(weight, weight.grad) for weight in module.parameters()]
        finally:
            torch.cuda.current_stream().wait_stream(stream)
            module.zero_grad()

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return ``run(inputs)`` as a leaf, which gathers a gradient for :meth:`backward`."""
        self._input.copy_(inputs)
        self._forward.replay()
        self._leaf = self._output.clone().requires_grad_()
        return self._leaf

    def backward(self) -> None:
        """Set the weights' gradients from that of the last result."""
        if self._leaf.grad is not None:
            self._gradient.copy_(self._leaf.grad)
            self._backward.replay()
            for weight, gradient in self._weight_gradients:
                weight.grad = gradient


def _rehearse(both_passes: Callable[[], None]) -> None:
    """Let the kernels set themselves up, and make sure that the host takes no part in the result."""
    both_passes()
    host_randomness, mode = (random.getstate(), torch.get_rng_state()), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            both_passes()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught or ()):
        raise NotReplayableError("the backbone waits for the device")
    if random.getstate() != host_randomness[0] or not torch.get_rng_state().equal(host_randomness[1]):
        raise NotReplayableError("the backbone draws random numbers on the host")
    # A graph keeps its activations' memory, which reviews would otherwise reuse.
    if torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved() / 2:
        raise NotReplayableError("the card has little memory to spare")
