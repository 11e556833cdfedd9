"""Tiny models and images that the tests share."""

import numpy as np
import timm
import torch
from PIL import Image

from vitda import Adapter, DualTokenViT, Schedule

VIT = "vit_tiny_patch16_224"
DISTILLED = "deit_tiny_distilled_patch16_224"
PRETRAINED = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
TINY = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}
COLOURS = {"blue": (40, 60, 200), "green": (50, 190, 60), "red": (200, 50, 40)}


def tiny_vit(name=VIT, **kwargs):
    """A random ViT whose weights are large enough for attention and LayerScale to matter."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = timm.create_model(name, **TINY | kwargs)
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def tiny_adapter(head=None, *, vit=None, arguments=None, schedule=None, **options):
    settings = {"steps": 6, "source_steps": 2, "batch_size": 4, "lr": 1e-3, "refine_every": 2} | (
        schedule or {}
    )
    backbone = DualTokenViT(vit or tiny_vit(), **TINY | (arguments or {}))
    return Adapter(backbone, head, schedule=Schedule(**settings), **{"device": "cpu"} | options)


def coloured(per_class, shift=0, seed=0):
    """Noisy squares as ``(image, colour)`` pairs."""
    rng = np.random.default_rng(seed)
    return [
        (
            Image.fromarray(rng.normal(np.add(colour, shift), 25, (40, 44, 3)).clip(0, 255).astype(np.uint8)),
            name,
        )
        for name, colour in COLOURS.items()
        for _ in range(per_class)
    ]


def write_folder(folder, pairs):
    for index, (image, label) in enumerate(pairs):
        (folder / label).mkdir(parents=True, exist_ok=True)
        image.save(folder / label / f"{index:03}.png")
    return folder


def weights_of(adapter):
    return adapter.classifier().state_dict()


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
