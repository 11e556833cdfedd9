"""Published accuracy (%), to print beside ours."""

from dataclasses import dataclass

CAVEAT = (
    "Nearly all of the published figures are of the best checkpoint by target labels. vitda's never are. "
    "DeiT and ResNet are pretrained on ImageNet-1k."
)


@dataclass(frozen=True)
class Published:
    """A method's mean and, where known, its scores in the order of ``Benchmark.tasks``."""

    method: str
    backbone: str
    origin: str
    mean: float
    scores: str = ""

    def by_task(self, tasks: list[str]) -> dict[str, float]:
        """Return the known scores, given all of the benchmark's ``tasks``."""
        return dict(zip(tasks, map(float, self.scores.split()), strict=True)) if self.scores else {}


_TLLIB, _CDTRANS, _TVT = "TLlib's README", "CDTrans's README", "TVT's README"
_WINTR, _VT_ADA, _VLP_UDA = "WinTR's paper", "VT-ADA's paper", "VLP-UDA's paper"
_SURVEY = "jindongwang/transferlearning"
_VIT_B = "ViT-B, ImageNet-21k"

# fmt: off
PUBLISHED = {
    "office31": [
        Published("DANN", "ResNet-50", _TLLIB, 86.1, "83.6 91.4 73.3 97.9 70.4 100.0"),
        Published("CDAN", "ResNet-50", _TLLIB, 87.7, "89.9 93.8 73.4 98.5 70.4 100.0"),
        Published("CDTrans", "DeiT-S", _CDTRANS, 90.4, "94.6 93.5 78.4 98.2 78.0 99.6"),
        Published("CDTrans", "DeiT-B", _CDTRANS, 92.6, "97.0 96.7 81.1 99.0 81.9 100.0"),
        Published("TVT", _VIT_B, _TVT, 93.9),
        Published("PMTrans", _VIT_B, _VLP_UDA, 95.0),
    ],
    "imageclef": [
        Published("DANN", "ResNet-50", _SURVEY, 85.0, "87.0 74.3 96.2 75.0 91.5 86.0"),
        Published("CDAN-M", "ResNet-50", _SURVEY, 88.1, "91.2 77.2 96.7 78.3 93.7 91.2"),
    ],
    "office-home": [
        Published("CDAN", "ResNet-50", _TLLIB, 68.8,
                  "55.2 72.4 77.6 62.0 69.7 70.9 62.4 54.3 80.5 75.5 61.0 83.8"),
        Published("CDTrans", "DeiT-S", _CDTRANS, 74.7,
                  "60.6 79.5 82.4 75.6 81.0 82.3 72.5 56.7 84.4 77.0 59.1 85.5"),
        Published("CDTrans", "DeiT-B", _CDTRANS, 80.5,
                  "68.8 85.0 86.9 81.5 87.1 87.3 79.6 63.3 88.2 82.0 66.0 90.6"),
        Published("WinTR", "DeiT-S", _WINTR, 77.2,
                  "65.3 84.1 85.0 76.8 84.5 84.4 73.4 60.0 85.7 77.2 63.1 86.8"),
        Published("VT-ADA (DANN)", _VIT_B, _VT_ADA, 74.5,
                  "52.5 81.1 86.4 71.8 79.7 81.3 73.3 55.3 87.5 79.3 58.3 87.8"),
        Published("VT-ADA (CDAN)", _VIT_B, _VT_ADA, 79.0,
                  "57.9 86.6 87.7 81.1 84.9 86.8 80.7 60.1 89.5 82.3 60.1 90.0"),
        Published("TVT", _VIT_B, _TVT, 83.6),
        Published("PMTrans", _VIT_B, _VLP_UDA, 88.9),
    ],
    "visda": [
        Published("CDTrans", "DeiT-B", _CDTRANS, 88.4, "88.4"),
        Published("WinTR", "DeiT-S", _WINTR, 88.8, "88.8"),
        Published("WinTR", "DeiT-B", _WINTR, 90.1, "90.1"),
        Published("TVT", _VIT_B, _TVT, 83.9, "83.9"),
        Published("PMTrans", _VIT_B, _VLP_UDA, 87.5, "87.5"),
    ],
    "domainnet": [
        Published("CDTrans", "DeiT-B", _CDTRANS, 45.2),
        Published("WinTR", "DeiT-S", _WINTR, 41.8,
                  "19.9 53.2 28.6 70.5 51.6 62.3 53.4 17.3 72.2 48.9 62.0 16.5 18.0 71.3 50.1 "
                  "45.1 4.9 26.1 17.5 23.5 63.1 21.0 55.9 17.6 48.8 65.3 18.4 54.1 25.8 70.1"),
        Published("WinTR", "DeiT-B", _WINTR, 46.8),
    ],
    "pacs": [],
}
# fmt: on
