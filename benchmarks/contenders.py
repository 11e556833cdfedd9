"""Who takes part, and how each is made ready."""

import importlib
from functools import partial
from typing import Any, NamedTuple

import contender_peers
import contender_stock
import contender_vitda
from timing import seconds_of
from workload import Steps, Workload

_OTHERS = {
    "papers": contender_stock.training,
    "tuned-eager": partial(contender_stock.training, tuned=True),
    "tuned-compiled": partial(contender_stock.training, tuned=True, compiled=True),
    "skada": contender_peers.skada_training,
    "pytorch-adapt": contender_peers.pytorch_adapt_training,
}
CONTENDERS = ("vitda", "vitda-compiled", *_OTHERS)
PEERS = {"skada": "skada.deep", "pytorch-adapt": "pytorch_adapt.hooks"}
FP32 = ("papers", *PEERS)


class Contender(NamedTuple):
    """A contender's steps, and the seconds that it spends on each image before them."""

    steps: Steps
    decoding: float


def savings(depth: int) -> dict[str, dict[str, Any]]:
    """Return vitda's settings that trade work for time or memory, by name."""
    patches, frozen = {"keep_patches": 0.5}, {"frozen_blocks": max(1, depth // 3)}
    return {
        "keep_patches=0.5": patches,
        f"frozen_blocks={frozen['frozen_blocks']}": frozen,
        "both": patches | frozen,
        "grad_checkpointing": {"grad_checkpointing": True},
    }


def why_missing(name: str) -> str | None:
    """Return the error of importing a peer, if there is one."""
    try:
        if name in PEERS:
            importlib.import_module(PEERS[name])
    except ImportError as error:
        return str(error)
    return None


def warmed_up(name: str, work: Workload) -> Contender:
    """Build the contender or the saving called ``name``, and take its first step (three off the CPU)."""
    if name in _OTHERS:
        contender = Contender(_OTHERS[name](work), 0.0)
    else:
        settings = {"vitda": {}, "vitda-compiled": {"compile": True}, **savings(work.depth)}[name]
        contender = Contender(*contender_vitda.training(work, **settings))
    seconds_of(lambda: list(contender.steps(1 if work.device.type == "cpu" else 3)), work.device)
    return contender
