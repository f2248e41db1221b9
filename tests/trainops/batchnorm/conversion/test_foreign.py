"""What other libraries do to a model with batch norms."""

import copy

import pytest
import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.plugins import TorchSyncBatchNorm
from timm.layers import BatchNormAct2d
from timm.models.byobnet import RepVggBlock
from timm.utils import reparameterize_model
from torch import nn
from torch.ao.quantization import fuse_modules

from tests.trainops.batchnorm.conversion.test_subclasses import Activated
from tests.trainops.batchnorm.reference import assert_same_step, randomise, with_reference
from trainops import SyncBN, convert_sync_batchnorm, revert_sync_batchnorm


def freeze_by_class(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm):
            layer.eval()


def freeze_by_name(model):
    model.apply(lambda layer: "BatchNorm" in type(layer).__name__ and layer.eval())


def freeze_2d(model):
    model.apply(lambda layer: isinstance(layer, nn.BatchNorm2d) and layer.eval())


@pytest.mark.parametrize("freeze", [freeze_by_class, freeze_by_name, freeze_2d, timm.utils.freeze])
def test_freezing(freeze):
    layers = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU(), BatchNormAct2d(3, act_layer=nn.GELU)
    model = randomise(nn.Sequential(*layers))
    plain, x = copy.deepcopy(model).double().eval(), torch.randn(4, 3, 3, 3)
    freeze(convert_sync_batchnorm(model, fuse=True, fold="always"))
    torch.testing.assert_close(model(x), plain(x.double()).float())
    torch.testing.assert_close(model[1].running_mean, plain[1].running_mean.float())


@pytest.mark.parametrize("prepare", [lambda model: model, revert_sync_batchnorm])
def test_a_layer_that_would_lose_its_activation_is_not_replaced(prepare):
    model = prepare(nn.Sequential(layer := SyncBN(3, activation="relu")))
    replace = timm.utils.freeze if isinstance(layer, SyncBN) else timm.layers.convert_sync_batchnorm
    with pytest.raises(TypeError, match="layer '0' of Sequential, and drop its activation"):
        replace(model)
    assert model[0] is layer
    model[0] = fresh = nn.BatchNorm2d(3)  # no converter's doing
    assert model[0] is fresh


def test_a_layer_that_shares_only_a_weight_is_assigned():
    model, new = nn.Sequential(SyncBN(3, activation="relu")), nn.BatchNorm2d(3)
    new.weight = model[0].weight
    model[0] = new
    assert model[0] is new


def test_timm_reparameterises_a_converted_model():
    model = randomise(RepVggBlock(4, 4)).double().eval()
    expected = model(x := torch.randn(2, 4, 5, 5, dtype=torch.float64))
    model = reparameterize_model(nn.Sequential(convert_sync_batchnorm(model, fuse=True)))
    assert not any(isinstance(part, SyncBN) for part in model.modules())
    torch.testing.assert_close(model(x), expected)


def lightning_there_and_back(model):
    return TorchSyncBatchNorm().revert(TorchSyncBatchNorm().apply(model))


@pytest.mark.parametrize(
    "convert",
    [
        nn.SyncBatchNorm.convert_sync_batchnorm,
        timm.layers.convert_sync_batchnorm,
        lightning_there_and_back,
    ],
)
def test_converters_after_ours_keep_the_function(convert):
    others = BatchNormAct2d(3, act_layer=nn.GELU), Activated(3), nn.BatchNorm2d(3), nn.SiLU()
    model, plain = with_reference(nn.Sequential(nn.BatchNorm2d(3), *others))
    plain[0].register_forward_hook(lambda _, __, y: y.relu())
    convert_sync_batchnorm(model)[0].activation = "relu"
    model = convert(convert_sync_batchnorm(model, fuse=True))
    assert_same_step(model, plain, torch.randn(4, 3, 3, 3))
    assert model[0].sync == (convert is not lightning_there_and_back)


def test_torchs_converter_keeps_ours_and_still_converts_the_rest():
    layer = revert_sync_batchnorm(SyncBN(3, activation="relu"))
    assert nn.SyncBatchNorm.convert_sync_batchnorm(layer) is layer and type(layer) is SyncBN
    assert layer.activation == "relu"
    for converter in nn.SyncBatchNorm, SyncBN:
        model = converter.convert_sync_batchnorm(nn.Sequential(layer, nn.BatchNorm1d(3)))
        assert model[0] is layer and isinstance(model[1], nn.SyncBatchNorm)
        assert isinstance(model[1], SyncBN) == (converter is SyncBN)


def test_optimiser_groups_find_it_among_torchs_norms():
    norms = tuple(kind for name, kind in vars(nn).items() if "Norm" in name)
    assert isinstance(SyncBN(3), norms) and repr(SyncBN(3)).startswith("SyncBN(3, ")


def test_without_a_bias():
    layer, x = randomise(SyncBN(3, bias=False, activation="silu")), torch.randn(5, 3)
    assert "bias" not in layer.state_dict()
    expected = F.silu(F.batch_norm(x.double(), None, None, layer.weight.double(), training=True))
    torch.testing.assert_close(layer(x), expected.float())
    layer.reset_parameters()
    assert layer.weight.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "tool", [getattr(torch.jit, "script", None), lambda m: fuse_modules(m, ["0", "1", "2"])]
)
def test_tools_for_torchs_layers_name_the_way_back(tool):
    if tool is None:
        pytest.skip("this torch has no torch.jit.script")
    model = randomise(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU())).eval()
    expected = model(x := torch.randn(2, 3, 3, 3))
    with pytest.raises(TypeError, match="revert_sync_batchnorm"):
        tool(convert_sync_batchnorm(model, fuse=True))
    torch.testing.assert_close(tool(revert_sync_batchnorm(model))(x), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_fx_quantisation_names_the_order_of_calls():
    quantize_fx = pytest.importorskip("torch.ao.quantization.quantize_fx")
    model = convert_sync_batchnorm(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU()))
    settings = torch.ao.quantization.get_default_qat_qconfig_mapping(), (torch.randn(2, 3, 3, 3),)
    with pytest.raises(TypeError, match="Prepare the model before converting it"):
        quantize_fx.prepare_qat_fx(model, *settings)
    prepared = quantize_fx.prepare_qat_fx(revert_sync_batchnorm(model), *settings)
    assert type(prepared.get_submodule("0")).__name__ == "ConvBnReLU2d"


def _exported_for_training():
    model, x = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)), torch.randn(2, 3, 3, 3)
    with pytest.raises(NotImplementedError, match="revert_sync_batchnorm"):
        torch.export.export(convert_sync_batchnorm(model), (x,))


@pytest.mark.slow
def test_pt2e_quantisation_gets_torchs_graph_or_the_order_of_calls(ranks):
    def calls(model):
        graph = torch.export.export(model, (torch.randn(2, 3, 3, 3),)).graph
        nodes = [node for node in graph.nodes if node.op == "call_function"]
        return [(node.target, [str(each) for each in node.args[1:]][-8:]) for node in nodes]

    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU())
    assert calls(model) == calls(convert_sync_batchnorm(model, fuse=True))
    ranks(2).run(_exported_for_training)


def _join():
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(3, 3), SyncBN(3)))

    def train(steps):
        with model.join():
            for _ in range(steps):
                model(torch.randn(4, 3)).sum().backward()

    train(2)
    with pytest.raises(RuntimeError, match="SyncBN needs every rank in every step"):
        train(1 + dist.get_rank())
    assert model.module[1].num_batches_tracked == 3
    model.module[1].eval()
    train(1 + dist.get_rank())


@pytest.mark.slow
def test_join_ends_an_uneven_loop_on_all_ranks(ranks):
    ranks(2).run(_join)


def test_a_reverted_layer_keeps_its_mode_switch_under_fx():
    model = revert_sync_batchnorm(nn.Sequential(SyncBN(3, activation="relu"))).double()
    traced, x = torch.fx.symbolic_trace(model).eval(), torch.randn(4, 3).double()
    torch.testing.assert_close(traced(x), x.relu() / (1 + 1e-5) ** 0.5)
