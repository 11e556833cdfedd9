"""DANN in a loop of your own, with only the backbone and the loss from vitda.

python examples/dann_loop.py photos/ sketches/ 200

Both folders have one subfolder per class, and the same classes. The target's only score the result.
"""

import sys

import torch
import torch.nn.functional as F
from timm.data import create_transform
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder

from vitda import DANNLoss, ViTFeatures
from vitda.losses import ramp

BATCH = 16

if __name__ == "__main__":
    source_folder, target_folder, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    backbone = ViTFeatures("vit_tiny_patch16_224.augreg_in21k_ft_in1k").to(device)
    config = backbone.model.pretrained_cfg
    transform = create_transform(backbone.image_size, mean=config["mean"], std=config["std"])
    source, target = ImageFolder(source_folder, transform), ImageFolder(target_folder, transform)
    if len(source.classes) < 2 or source.classes != target.classes:
        sys.exit(f"Both need the same two or more class folders, not {source.classes} and {target.classes}.")

    classifier = torch.nn.Linear(backbone.num_features, len(source.classes)).to(device)
    adversarial = DANNLoss(backbone.num_features).to(device)  # It holds the discriminator.
    new_layers = [*classifier.parameters(), *adversarial.parameters()]
    optimizer = torch.optim.AdamW([{"params": backbone.parameters(), "lr": 3e-5}, {"params": new_layers}])

    loaders = [
        DataLoader(images, BATCH, sampler=RandomSampler(images, num_samples=steps * BATCH))
        for images in (source, target)
    ]
    for step, ((source_images, labels), (target_images, _)) in enumerate(zip(*loaders, strict=True)):
        images = torch.cat([source_images, target_images]).to(device)
        source_features, target_features = backbone(images).chunk(2)
        loss = F.cross_entropy(classifier(source_features), labels.to(device))
        loss = loss + adversarial(source_features, target_features, coefficient=ramp(step / steps))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    model = torch.nn.Sequential(backbone, classifier).eval()
    with torch.no_grad():
        hits = [
            model(images.to(device)).argmax(1).cpu() == labels for images, labels in DataLoader(target, 64)
        ]
    print(f"Target accuracy: {torch.cat(hits).float().mean():.1%}")
