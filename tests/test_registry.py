"""Every ViT that timm has, on the meta device, which checks shapes and needs no memory."""

import json
from dataclasses import asdict

import pytest
import timm
import torch

from vitda import DualTokenViT
from vitda.backbones import ModelSpec

MODULES = (
    "vision_transformer deit vision_transformer_hybrid vision_transformer_relpos eva beit naflexvit vitamin"
)


def shapes(backbone):
    return {name: weight.shape for name, weight in backbone.weights().items()}


@pytest.mark.parametrize("name", timm.list_models(module=MODULES.split()))
def test_a_vit_takes_two_tokens_drops_patches_and_can_be_rebuilt(name):
    # One block shows what the rest would. Sapiens lists its number of heads block by block.
    options = {"depth": 1} | ({"num_kv_heads": 2} if "sapiens2" in name else {})
    with torch.device("meta"), torch.no_grad():
        backbone = DualTokenViT(name, pretrained=False, **options)
        backbone.keep_patches = 0.5
        src, tgt = backbone(torch.empty(2, 3, 224, 224))
        spec = ModelSpec(**json.loads(json.dumps(asdict(backbone.spec))))
        rebuilt = DualTokenViT(spec.create(), **spec.arguments)
    assert src.shape == tgt.shape == (2, backbone.model.num_features)
    assert rebuilt.image_size == (224, 224) and shapes(rebuilt) == shapes(backbone)
