"""Random numbers that depend on the seed alone, and leave the caller's as they were."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: int | str) -> int:
    """Return a 32-bit seed that is unrelated to that of any other ``parts``."""
    return int.from_bytes(hashlib.blake2s("/".join(map(str, parts)).encode(), digest_size=4).digest())


def reseed(device: torch.device, *parts: int | str) -> None:
    """Seed every generator that a model on ``device``, or a user's transform, draws from."""
    seed = derive_seed(*parts)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def private_randomness(device: torch.device, seed: int) -> Iterator[None]:
    """Start from ``seed``, and put all that :func:`reseed` touches back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerated = device.type in ("cuda", "mps")
    with torch.random.fork_rng(
        [device] if accelerated else [], device_type=device.type if accelerated else "cuda"
    ):
        try:
            reseed(device, seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
