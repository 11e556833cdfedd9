"""What the first release wrote must open in every later one, so the files in format1/ are never rewritten.

They come from a random ViT of width 8 and generated images; the checkpoints are from step 4 of 8.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from helpers import VIT, assert_identical

from vitda import Adapter, AdversarialHead, CDANLoss, DualTokenViT, LastSelector, Schedule, WinWinHead

FILES = Path(__file__).with_name("format1")
HEADS = {"winwin": WinWinHead, "adversarial": lambda: AdversarialHead(CDANLoss(hidden=8), bottleneck=4)}


def resume(name, folder, **options):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2, "num_classes": 0}
    vit = timm.create_model(VIT, **sizes)
    vit.load_state_dict(safetensors.torch.load_file(FILES / "start.safetensors"))
    shutil.copytree(FILES / f"{name}_run", folder, dirs_exist_ok=True)
    options = {"schedule": Schedule(steps=8, source_steps=2, batch_size=4), "precision": "fp32"} | options
    adapter = Adapter(DualTokenViT(vit), HEADS[name](), selector=LastSelector(), device="cpu", **options)
    return adapter.fit(FILES / "source", FILES / "target", run_dir=folder)


@pytest.mark.parametrize("name", HEADS)
def test_a_saved_model_opens_whole_and_predicts_as_it_did(name):
    adapter = Adapter.load(FILES / name, device="cpu", precision="fp32")
    config = json.loads((FILES / name / "vitda.json").read_text())
    assert adapter.classes == ["blue", "red"]
    assert asdict(adapter.history).items() >= config["history"].items()
    assert json.loads(json.dumps(asdict(adapter.preprocessing))).items() >= config["preprocessing"].items()
    stored, loaded = safetensors.torch.load_file(FILES / name / config["weights"]), adapter.classifier()
    assert_identical({key: loaded.state_dict()[key] for key in stored}, stored)
    expected = torch.tensor(json.loads((FILES / "probabilities.json").read_text())[name])
    torch.testing.assert_close(
        adapter.predict(FILES / "target").probabilities.log(), expected.log(), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("name", HEADS)
def test_a_checkpoint_resumes(name, tmp_path):
    earlier = torch.load(FILES / f"{name}_run" / "vitda-checkpoint.pt")["state"]["history"]
    adapter = resume(name, tmp_path)
    assert adapter.history.plan == earlier["plan"]
    assert adapter.history.losses[:4] == earlier["losses"]
    assert [row["step"] for row in adapter.history.losses] == list(range(1, 9))
    assert adapter.evaluate(FILES / "target").accuracy == 1
