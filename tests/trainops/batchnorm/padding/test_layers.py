"""Which layers a block's mask reaches, what they compute, and what is refused."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import trainops
from trainops import masked

from .reference import Batch, check_step, conformer, one_by_one, pair, speech

WINDOWS = {
    "valid": nn.Conv1d(2, 2, 5, 3),
    "dilated": nn.Conv1d(2, 2, 3, 2, 1, 3),
    "longer": nn.Conv1d(2, 2, 2, 1, 3),
    "same": nn.Conv1d(2, 2, 3, padding="same", dilation=2),
    "named valid": nn.Conv1d(2, 2, 3, padding="valid"),
    "pointwise": nn.Conv1d(2, 2, 1, 2),
    "transposed": nn.ConvTranspose1d(2, 2, 3, 1, 1),
    "max": nn.MaxPool1d(3, 2, 1),
    "max, ceil": nn.MaxPool1d(3, 2, ceil_mode=True),
    "max, ceil, padded": nn.MaxPool1d(2, 3, 1, ceil_mode=True),
    "average": nn.AvgPool1d(3, 2, 1),
    "group norm": nn.GroupNorm(1, 2),
    "mean": nn.AdaptiveAvgPool1d(1),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_each_length_is_that_of_the_sample_alone(device, name):
    layers = nn.Conv1d(2, 2, 2, 2), copy.deepcopy(WINDOWS[name]), nn.BatchNorm1d(2)
    model, plain = pair(nn.Sequential(*layers), device)
    for length in 26, 29:
        check_step(model, plain, Batch(range(12, 27), device, length))
    check_step(model.eval(), plain.eval(), Batch([12, 19], device))


def test_a_spectrogram_takes_the_mask_on_its_time_axis(device):
    first = nn.Conv2d(2, 3, 3, 2, 1), nn.BatchNorm2d(3), nn.Flatten(1, 2)
    layers = *first, nn.Conv1d(12, 2, 3, padding=1), nn.BatchNorm1d(2)
    model, plain = pair(nn.Sequential(*layers), device)
    check_step(model, plain, Batch([20, 9], device, shape=(2, 8)))
    square = Batch([8, 5], device, shape=(2, 8))
    with pytest.raises(ValueError, match=r"two of its axes.*mask\[:, None, :\]"):
        check_step(model, plain, square)
    square.mask = square.mask[:, None, :]
    check_step(model, plain, square)


def test_pictures_padded_on_two_sides(device):
    model, plain = pair(nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.BatchNorm2d(3)), device)
    x, mask = torch.randn(1, 2, 9, 8).to(plain[0].weight), torch.zeros(1, 9, 8, dtype=torch.int64)
    mask[:, :5, :6] = 1
    with masked(model, mask):
        assert_close(model(x)[..., :3, :3], plain(x[..., :5, :6]))


def test_a_pooled_layer_counts_the_samples_that_are_not_empty(device):
    layers = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.BatchNorm1d(2)
    model, plain = pair(nn.Sequential(*layers), device)
    batch = Batch([6, 3, 4, 0], device)
    with masked(model, batch.mask):
        y = model(batch.x)
    assert_close(y[:3], plain[2](torch.cat([x.mean(2) for x in batch.samples[:3]])))


def test_gaps_serve_until_the_length_changes():
    model, plain = pair(nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2)), "cpu")
    x, left_padded = torch.randn(1, 2, 12).double(), torch.arange(12)[None] >= 3
    with masked(model, left_padded):
        assert_close(model(x)[..., 3:], plain(x[..., 3:]))
    model = pair(speech(), "cpu")[0]
    with masked(model, left_padded), pytest.raises(ValueError, match="Pad at the end"):
        model(x)


class EveryOther(nn.Module):
    def forward(self, x):
        return x[..., ::2]


@pytest.mark.parametrize("after", [[], [nn.Conv1d(2, 2, 3, padding=1)]], ids=["norm", "conv"])
def test_a_length_that_other_code_made_needs_its_own_mask(device, after):
    part = nn.Sequential(*after, nn.BatchNorm1d(2))
    model, plain = pair(nn.Sequential(nn.BatchNorm1d(2), EveryOther(), part), device)
    batch = Batch([10, 5], device)
    with masked(model, batch.mask):
        with pytest.raises(ValueError, match=r"does not fit the input of '2.0'.*its own mask"):
            model(batch.x)
        with masked(model[2], batch.mask[:, ::2]):
            batch.losses(model(batch.x), plain)
        with masked(model[2], None):
            assert_close(model[2](batch.samples[1]), plain[2](batch.samples[1]))


def test_two_layers_that_make_one_length_differently_are_refused():
    branches = nn.ModuleList([nn.Conv1d(2, 2, 3, 2, 1), nn.AvgPool1d(2), trainops.SyncBN(2)])
    batch = Batch([8, 5], "cpu")  # 5 becomes 3 in the first, and 2 in the second
    with masked(branches.double(), batch.mask), pytest.raises(ValueError, match="two layers made"):
        branches[2](branches[0](batch.x) + branches[1](batch.x))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"),
        nn.AvgPool1d(3, 2, 1, count_include_pad=False),
        nn.AvgPool1d(3, 2, ceil_mode=True),
        nn.AdaptiveAvgPool1d(3),
    ],
    ids=str,
)
def test_a_layer_that_must_read_the_padding_is_refused(layer):
    batch = Batch([8, 5], "cpu")
    with masked(layer.double(), batch.mask), pytest.raises(ValueError, match="depends on the pad"):
        layer(input=batch.x)


def test_bad_arguments():
    mask, model = torch.ones(2, 8, dtype=torch.bool), speech()
    with pytest.raises(TypeError, match="convert_sync_batchnorm"):
        masked(model, mask)
    trainops.convert_sync_batchnorm(model)
    with pytest.raises(TypeError, match="bool or integer"):
        masked(model, mask.float())
    with pytest.raises(ValueError, match="From lengths"):
        masked(model, mask.sum(1))
    with pytest.raises(TypeError, match="a module and then a mask"):
        masked(mask, model)
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        masked(nn.DataParallel(model), mask)
    with masked(model, mask), pytest.raises(ValueError, match="does not fit"):
        model(torch.randn(3, 2, 8))


def test_exact_statistics_leave_out_the_padding(device):
    model, plain = pair(speech()[0], device)
    batches = [Batch(lengths, device) for lengths in ([20, 9], [7, 12])]

    def loader():
        for batch in batches:
            with masked(model, batch.mask):
                yield batch.x

    trainops.recompute_statistics(model, loader())
    seen = torch.cat(one_by_one(plain[0], [x for each in batches for x in each.samples]), -1)
    assert_close((model[1].running_var, model[1].running_mean), torch.var_mean(seen, (0, 2)))


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "fuse"), [("layer", False), ("group", False), ("layer", True)])
def test_wav2vec2_conformer(device, norm, fuse):
    model, plain = pair(conformer(norm), device, fuse=fuse)
    model.gradient_checkpointing_enable()
    audio = torch.randn(2, 300).to(device, torch.float64)

    def run(lengths, length):
        mask = (torch.arange(length) < torch.tensor(lengths)[:, None]).long().to(device)
        with masked(model, mask):
            return model(audio[: len(lengths), :length], attention_mask=mask).last_hidden_state

    expected = plain(audio[:1, :143]).last_hidden_state
    frames = expected.shape[1]
    y = run([143], 300)[:, :frames]
    assert_close(y, expected)
    y.sin().sum().backward(), expected.sin().sum().backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))
    assert_close(list(model.buffers()), list(plain.buffers()))
    if not fuse:  # which would trace again for each size
        assert_close(run([143, 200], 300)[:, :frames], run([143, 200], 200)[:, :frames])
        model.load_state_dict(plain.state_dict())
        model.eval()
        assert_close(run([143, 300], 300)[:1, :frames], plain.eval()(audio[:1, :143])[0])
