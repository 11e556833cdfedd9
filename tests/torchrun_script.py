"""A user's script that knows nothing of processes. Each records what it saw."""

import os
import sys
from pathlib import Path

import torch
from helpers import tiny_adapter, weights_of

from vitda import Adapter, AdversarialHead, ContrastiveLoss, LastSelector, WinWinHead, write_csv, write_report

source, target, out = map(Path, sys.argv[1:])
sizes = set()


class CountingLoss(ContrastiveLoss):
    def forward(self, anchors, anchor_labels, keys, key_labels):
        sizes.add((len(anchors), len(keys)))
        return super().forward(anchors, anchor_labels, keys, key_labels)


def fit(head, target=target, **options):
    return tiny_adapter(head, selector=LastSelector(), precision="fp32").fit(source, target, **options)


adapter = fit(WinWinHead(CountingLoss()), monitor=source, run_dir=out / "run")
adapter.save(out / "model")
predictions = Adapter.load(out / "model", device="cpu", precision="fp32").predict(target)
predictions.to_csv(out / "labels.csv")
write_csv(adapter.predict_batches(target, 5), out / "streamed.csv")
verdict = write_report(adapter, source, target, out / "report.html")
frozen = tiny_adapter(schedule={"steps": 0, "source_steps": 0}, precision="fp32").fit(source, target)
seen = {
    "weights": weights_of(adapter),
    "resumed": weights_of(fit(WinWinHead(CountingLoss()), run_dir=out / "run")),
    "adversarial": weights_of(fit(AdversarialHead(), predictions.paths[:1])),
    "frozen": frozen.predict(target).probabilities,
    "probabilities": predictions.probabilities,
    "single": adapter.predict(predictions.paths[:1]).probabilities,
    "confusion": adapter.evaluate(target).confusion,
    "baseline keys": adapter.baseline.keys,
    "compared all": "On 21 labelled" in verdict.summary,
    "sizes": sorted(sizes),
}
try:
    adapter.predict(predictions.paths[int(os.environ["RANK"]) :: 2])
except ValueError as error:
    seen["own shards refused"] = "different images" in str(error)
torch.save(seen, out / f"{os.environ['RANK']}.pt")
