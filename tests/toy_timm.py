"""Let scripts that name a pretrained model run offline, on a tiny random one."""

import timm
import torch
from helpers import TINY

TINY_RESNET = {"layers": (1, 1, 1, 1), "channels": (4, 4, 4, 8)}


def shrink_timm(monkeypatch):
    create = timm.create_model

    def create_tiny(name, **arguments):
        arguments |= (TINY_RESNET if name.startswith("resnet") else TINY) | {"pretrained": False}
        if "dinov2" in name:  # Untrained, its layer scale leaves images apart by no more than rounding.
            arguments["init_values"] = 1.0
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return create(name, **arguments)

    monkeypatch.setattr(timm, "create_model", create_tiny)
