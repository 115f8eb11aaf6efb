"""Trains torchvision's ResNet-50 on synthetic images, before and after `ferrostat.torch.convert`."""

import torch
import torchvision
from compare import compare, options
from torch import Tensor

CLASSES = 10


def main() -> None:
    settings = options(__doc__, gpu_batch=256, cpu_batch=8)
    on_gpu = settings.device == "cuda"
    batch, side = settings.batch, 224 if on_gpu else 64
    torch.manual_seed(0)
    with torch.device(settings.device):
        model = torchvision.models.resnet50(num_classes=CLASSES, zero_init_residual=True)
        colours = torch.randn(CLASSES, 3, 1, 1)

    def next_batch() -> tuple[Tensor, Tensor]:
        """Noise, tinted with its class's colour."""
        labels = torch.randint(CLASSES, (batch,), device=settings.device)
        images = torch.randn(batch, 3, side, side, device=settings.device) + colours[labels]
        return images.contiguous(memory_format=torch.channels_last), labels

    model.to(memory_format=torch.channels_last)
    compare(model, next_batch, settings, learning_rate=0.002, autocast=on_gpu)


if __name__ == "__main__":
    main()
