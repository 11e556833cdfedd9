from helpers import PRETRAINED

from vitda import Adapter, Schedule


def test_refining_frozen_features_beats_the_probe(data_root):
    source, target = data_root / "office31" / "dslr", data_root / "office31" / "amazon"
    history = Adapter(PRETRAINED, schedule=Schedule(steps=0)).fit(source, target, monitor=target).history
    assert history.selection["monitor_accuracy"] > history.baseline["monitor_accuracy"] + 0.05 > 0.7
