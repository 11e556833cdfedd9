"""The parts of a run."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..backbones import Backbone
from ..heads import Head
from ..refiners import Refiner
from .callbacks import Callback
from .device import Runtime
from .domains import TrainingData
from .schedule import Schedule
from .selection import Selector

Weights = dict[str, dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a run is made of. The backbone and the built head are on the runtime's device."""

    backbone: Backbone
    head: Head
    data: TrainingData
    refiner: Refiner
    selector: Selector
    schedule: Schedule
    runtime: Runtime
    seed: int
    callbacks: Sequence[Callback] = ()

    def notify(self, event: str, value: object) -> None:
        """Call the callbacks' method ``event``, each with a copy of ``value`` of its own."""
        if self.runtime.world.rank == 0:
            for callback in self.callbacks:
                getattr(callback, event)(copy.deepcopy(value))

    def agree_on_weights(self) -> None:
        """Give all processes the first one's backbone, in case any of it was drawn at random."""
        for parameter in self.backbone.parameters():
            parameter.detach().copy_(self.runtime.world.agree(parameter.detach()))

    def weights(self) -> Weights:
        """Return a copy, on the host, of the backbone's and the head's weights."""
        parts = {"backbone": self.backbone.weights(), "head": self.head.state_dict()}
        return {
            part: {name: value.to("cpu", copy=True) for name, value in state.items()}
            for part, state in parts.items()
        }

    def load_weights(self, weights: Weights) -> None:
        """Go back to a result of :meth:`weights`."""
        self.backbone.load_weights(weights["backbone"])
        self.head.load_state_dict(weights["head"])
