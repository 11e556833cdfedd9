from helpers import PRETRAINED

from vitda import Adapter, Schedule, SourceOnlyHead


def test_refining_frozen_features_beats_the_probe(data_root):
    source, target = data_root / "office31" / "dslr", data_root / "office31" / "amazon"
    probe, refined = (
        Adapter(PRETRAINED, head, schedule=Schedule(steps=0))
        .fit(source, target, monitor=target)
        .history.selection
        for head in (SourceOnlyHead(), None)
    )
    assert refined["monitor_accuracy"] > probe["monitor_accuracy"] + 0.05 > 0.7
