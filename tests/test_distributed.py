import subprocess
import sys
from pathlib import Path

import torch
from helpers import assert_identical, tiny_adapter, tiny_vit

from vitda import Adapter


def test_two_processes_train_one_model(source, target, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("torchrun_script.py")
    subprocess.run([*launch, "--nproc-per-node=2", script, source, target, tmp_path], check=True, timeout=300)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert_identical(first, second)
    assert_identical(first["resumed"], first["weights"])
    name = "blocks.2.mlp.fc1.weight"
    assert not torch.equal(first["weights"][f"backbone.model.{name}"], tiny_vit().state_dict()[name])
    assert first["own shards refused"]
    assert first["sizes"] == [(2, 4)]  # Each process's anchors meet the keys of both.

    # The target's 21 images don't divide by two.
    alone = Adapter.load(tmp_path / "model", device="cpu", precision="fp32")
    torch.testing.assert_close(first["probabilities"], alone.predict(target).probabilities)
    torch.testing.assert_close(first["single"], first["probabilities"][:1])
    assert_identical(first["confusion"], alone.evaluate(target).confusion)
    assert len((tmp_path / "labels.csv").read_text().splitlines()) == 22
    assert (tmp_path / "streamed.csv").read_text() == (tmp_path / "labels.csv").read_text()
    assert first["compared all"] and (tmp_path / "report.html").exists()
    frozen = tiny_adapter(schedule={"steps": 0, "source_steps": 0}, precision="fp32").fit(source, target)
    torch.testing.assert_close(first["frozen"], frozen.predict(target).probabilities, atol=5e-3, rtol=0)
