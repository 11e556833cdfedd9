import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import DISTILLED, VIT, tiny_adapter, tiny_vit
from PIL import Image
from torchvision.transforms import v2

from vitda import AdversarialHead, LastSelector, WinWinHead, export_onnx


@pytest.mark.parametrize(
    ("head", "name", "options"),
    [
        (WinWinHead, VIT, {}),
        (WinWinHead, DISTILLED, {}),
        (WinWinHead, VIT, {"global_pool": "avg", "class_token": False}),
        (lambda: AdversarialHead(bottleneck=8), VIT, {}),
    ],
)
def test_onnxruntime_gives_what_predict_does(head, name, options, source, target, tmp_path):
    vit = tiny_vit(name, **options)
    adapter = tiny_adapter(head(), vit=vit, arguments=options, selector=LastSelector(), precision="fp32")
    adapter.fit(source, target)
    export_onnx(adapter, tmp_path / "model.onnx")
    (file,) = tmp_path.iterdir()
    onnx.checker.check_model(file)
    assert b"backbones/base.py" not in file.read_bytes()

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    assert session.get_inputs()[0].shape == ["batch", 3, 32, 32]
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["blue", "green", "red"]
    settings = json.loads(metadata["preprocessing"])
    side = int(settings["size"][0] / settings["crop_pct"])
    resize = v2.Resize(side, v2.InterpolationMode(settings["interpolation"]))
    prepare = v2.Compose([resize, v2.CenterCrop(settings["size"]), v2.PILToTensor()])
    expected = adapter.predict(target)
    images = (torch.stack([prepare(Image.open(path)) for path in expected.paths]) / 255).numpy()
    for count in (1, 21):
        (probabilities,) = session.run(["probabilities"], {"images": images[:count]})
        np.testing.assert_allclose(probabilities, expected.probabilities[:count], rtol=5e-3)
