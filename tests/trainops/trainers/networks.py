"""Other people's networks with batch norms, small, for the manual's recipes."""

import torch

PICTURES = 8


def mobilenet(**options):
    from torchvision.models import MobileNetV2

    model = MobileNetV2(3, inverted_residual_setting=[[2, 8, 2, 1]], dropout=0, **options)
    torch.nn.init.normal_(model.classifier[1].weight, std=0.03)
    return model


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=4, hidden_sizes=[16], depths=[1], num_labels=3)
    return ResNetForImageClassification(config)


NETWORKS = {"lightning": mobilenet, "hugging_face": resnet, "norm_layer": mobilenet}


def pictures():
    """One step's worth. Their means differ, so that a rank's own statistics would show."""
    images = torch.randn(PICTURES, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return [{"pixel_values": x + i, "labels": torch.tensor(i % 3)} for i, x in enumerate(images)]
