"""A padded batch against float64 torch on its samples one by one, each without padding."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import trainops
from tests.trainops.batchnorm.reference import randomise
from tests.trainops.loss.reference import place


def speech():
    """It shortens the input twice, and each of its padded convolutions would read the padding."""
    front = nn.Conv1d(2, 4, 4, 2), nn.BatchNorm1d(4), nn.ReLU()
    middle = nn.Conv1d(4, 4, 3, 2, 1), nn.BatchNorm1d(4), nn.SiLU()
    back = nn.Conv1d(4, 4, 5, padding=2), nn.BatchNorm1d(4), nn.Tanh()
    return nn.Sequential(*(nn.Sequential(*part) for part in (front, middle, back)))


def conformer(norm):
    from transformers import Wav2Vec2ConformerConfig, Wav2Vec2ConformerModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    front = {"conv_dim": (4, 4), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    config = Wav2Vec2ConformerConfig(
        **sizes | front,
        **dict.fromkeys(["hidden_dropout", "activation_dropout", "attention_dropout"], 0.0),
        **dict.fromkeys(["conformer_conv_dropout", "layerdrop", "mask_time_prob"], 0.0),
        num_hidden_layers=2,
        num_conv_pos_embedding_groups=2,
        conv_depthwise_kernel_size=7,
        feat_extract_norm=norm,
        initializer_range=0.5,
    )
    return Wav2Vec2ConformerModel(config)


def pair(model, device, **options):
    """The model converted, and as it was."""
    plain = randomise(model).to(device, torch.float64)
    return trainops.convert_sync_batchnorm(copy.deepcopy(plain), **options), plain


def one_by_one(model, samples):
    """Only a batch norm sees them together, joined along their last axis."""
    for layer in (module for module in model.modules() if not list(module.children())):
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            samples = layer(torch.cat(samples, -1)).split([x.shape[-1] for x in samples], -1)
        else:
            samples = [layer(x) for x in samples]
    return samples


class Batch:
    """`x` and `mask` are this rank's share. The padding holds NaN."""

    def __init__(self, lengths, device, length=None, shape=(2,)):
        length, (rank, ranks) = length or max(lengths), place()
        self.samples = [torch.randn(1, *shape, n).to(device, torch.float64) for n in lengths]
        padded = [
            nn.functional.pad(x, (0, length - x.shape[-1]), value=torch.nan) for x in self.samples
        ]
        self.own = slice(rank, None, ranks)
        self.x = torch.cat(padded)[self.own].clone().requires_grad_()
        self.mask = (torch.arange(length) < torch.tensor(lengths)[self.own, None]).to(device)

    def losses(self, y, plain):
        """Of `y` and of the reference, once their real positions have been found equal."""
        expected = one_by_one(plain, self.samples)
        real = [own[None, ..., : e.shape[-1]] for own, e in zip(y, expected[self.own], strict=True)]
        assert_close(real, list(expected[self.own]))
        return [sum(each.sin().sum() for each in outputs) for outputs in (real, expected)]


def assert_same_training(model, plain):
    """Gradients, summed over the ranks, and buffers."""
    for own, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        if dist.is_initialized():
            dist.all_reduce(own.grad)
        assert_close(own.grad, theirs.grad)
    assert_close(list(model.buffers()), list(plain.buffers()))
    model.zero_grad(), plain.zero_grad()


def check_step(model, plain, batch, call=None):
    with trainops.masked(model, batch.mask):
        y = (call or model)(batch.x)
    for loss in batch.losses(y, plain):
        loss.backward()
    assert_same_training(model, plain)
