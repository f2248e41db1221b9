import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import trainops
from tests.trainops.loss.reference import exact, own_classes, own_rows

pytestmark = pytest.mark.slow


def tensor_parallel(device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for classes in 7, 4:  # on three ranks 3, 3, 1 and 2, 2, 0: not class_range's split
        layer = nn.Linear(5, classes, bias=False).to(device, torch.float64)
        hidden, weight = exact(torch.randn(2, 3, 5, device=device)), exact(layer.weight.clone())
        tokens, own = torch.randint(classes, (2, 3), device=device), exact(hidden)
        expected = F.cross_entropy((hidden @ weight.T).mT, tokens, label_smoothing=0.1)
        expected.backward()
        parallelize_module(layer, mesh, ColwiseParallel(use_local_output=False))
        target = distribute_tensor(tokens, mesh, [Replicate()]) if classes == 4 else tokens
        loss = trainops.sharded_cross_entropy(layer(own), target, label_smoothing=0.1)
        loss.backward()
        got = loss, own.grad, layer.weight.grad.full_tensor()
        assert_close(got, (expected, hidden.grad, weight.grad), rtol=0, atol=1e-13)
    by_batch = distribute_tensor(torch.ones(6, 4, device=device), mesh, [Shard(0)])
    with pytest.raises(ValueError, match="sharded by class"):
        trainops.sharded_cross_entropy(by_batch, tokens.flatten())


def test_a_dtensor_of_logits(ranks_on_device, device):
    ranks_on_device(3).run(tensor_parallel, device)


def same_batch(device):
    hidden, weight, bias = (exact(torch.randn(s, device=device)) for s in [(4, 5), (7, 5), (7,)])
    tokens, mine = torch.randint(7, (4,), device=device), own_classes(7)
    F.cross_entropy(F.linear(hidden, weight, bias), tokens).backward()
    own = exact(hidden), exact(weight[mine]), exact(bias[mine])
    trainops.sharded_cross_entropy(trainops.sharded_linear(*own), tokens, 7).backward()
    expected = [hidden.grad, weight.grad[mine], bias.grad[mine]]
    assert_close([tensor.grad for tensor in own], expected, rtol=0, atol=1e-13)


def test_sharded_linear_gives_the_trunk_every_ranks_share(ranks_on_device, device):
    ranks_on_device(3).run(same_batch, device)


class Tied(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(table[own_classes(7)].clone(), freeze=False)
        self.trunk = nn.Linear(3, 3, dtype=torch.float64)
        self.head = trainops.ShardedClassifier(3, 7, weight=self.embedding.weight)

    def forward(self, tokens):
        return self.head(self.trunk(self.head.embed(tokens)), (tokens + 1) % 7)


def tied_step(folder, batches):
    table, tokens = exact(torch.randn(7, 3)), torch.randint(7, (sum(batches),))
    model, trunk = Tied(table.detach()), nn.Linear(3, 3, dtype=torch.float64)
    trunk.load_state_dict(model.trunk.state_dict())
    F.cross_entropy(trunk(table[tokens]) @ table.T, (tokens + 1) % 7).backward()
    norm = nn.utils.clip_grad_norm_([table, *trunk.parameters()], 0.1)
    wrapped = DistributedDataParallel(trainops.exclude_from_ddp(model))
    wrapped(tokens[own_rows(batches)]).backward()
    assert_close(trainops.clip_grad_norm_(wrapped, 0.1), norm)
    assert_close(model.embedding.weight.grad, table.grad[own_classes(7)], rtol=0, atol=1e-13)
    whole = trainops.whole_state_dict(model)
    assert torch.equal(whole["embedding.weight"], table)
    assert torch.equal(whole["head.weight"], table)
    trainops.save_checkpoint(folder, wrapped)
    with pytest.raises(RuntimeError, match="token is outside"):
        model.head.embed(torch.tensor([7 * dist.get_rank()]))
    return table.tolist()


def tied_load(folder, table):
    model = Tied(torch.zeros(7, 3, dtype=torch.float64))
    trainops.load_checkpoint(folder, model)
    assert model.embedding.weight is model.head.weight
    assert model.head.weight.tolist() == table[own_classes(7)]


def test_a_tied_weight_is_clipped_kept_out_of_ddp_and_saved(ranks, tmp_path):
    table, _ = ranks(2).run(tied_step, tmp_path, [5, 2])
    ranks(3).run(tied_load, tmp_path, table)
