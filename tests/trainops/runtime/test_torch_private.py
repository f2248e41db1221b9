"""One test for each private API of torch that we use. On a new torch, read these failures first."""

import ast
import inspect
import pickle
import subprocess
import sys
import time
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.trainops.batchnorm.paths.test_replicas import apply_in_threads
from trainops.runtime import _dynamo_private as dynamo
from trainops.runtime import _torch_private as private

ROOT = Path(__file__).parents[3]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and not name.startswith("_trainops")


def names_in(node):
    """(private names that the node defines, those that it takes from elsewhere)."""
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
            return [name], []
        case ast.Attribute(_, name, ast.Store()):
            return [name], []
        case ast.Attribute(_, name):
            return [], [name]
        case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
            return [], [name]
        case ast.ImportFrom(module, names, 0) if module.startswith("torch"):
            return [], [*module.split("."), *(alias.name for alias in names)]
        case ast.Import(names):
            return [], [part for alias in names for part in alias.name.split(".")]
    return [], []


def test_no_other_module_uses_one():
    ours, used = {"_replace", "_make", "_asdict", "_fields"}, set()
    for folder in "trainops", "export":
        for file in (ROOT / folder).rglob("*.py"):
            if file.name not in ("_torch_private.py", "_dynamo_private.py"):
                for defined, taken in map(names_in, ast.walk(ast.parse(file.read_text()))):
                    ours.update(defined)
                    used.update((file.name, name) for name in filter(is_private, taken))
    assert used and {(file, name) for file, name in used if name not in ours} == set()


WITHOUT_PRIVATE_NAMES = """
import sys, torch, torch.ao.quantization.fuser_method_mappings as fusers
del torch.nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle
del fusers._DEFAULT_OP_LIST_TO_FUSER_METHOD, torch.nn.Module._wrapped_call_impl
import torch._dynamo, torch.distributed.algorithms.join

def trace(frame, event, _):
    code = frame.f_code
    is_ours = code.co_filename.endswith(("_torch_private.py", "_dynamo_private.py"))
    if event == "call" and is_ours and code.co_flags & 1:
        print(code.co_name)

sys.setprofile(trace)
import trainops
sys.setprofile(None)
assert list(vars(trainops.runtime._torch_private.pytree)) == ["_module"]
"""


@pytest.mark.slow
def test_importing_needs_none():
    called = subprocess.check_output([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], text=True)
    assert {name for name in called.split() if "__" not in name} == set()
    statements = [s for m in (private, dynamo) for s in ast.parse(inspect.getsource(m)).body]
    plain = [s for s in statements if isinstance(s, ast.Import | ast.ImportFrom | ast.Assign)]
    taken = [name for s in plain for node in ast.walk(s) for name in names_in(node)[1]]
    assert list(filter(is_private, taken)) == []


@pytest.mark.parametrize(("module", "alias"), [(private, "private"), (dynamo, "dynamo")])
def test_each_has_a_test_here(module, alias):
    functions = inspect.getmembers(module, inspect.isfunction)
    own = [name for name, each in functions if each.__module__ == module.__name__]
    source = Path(__file__).read_text()
    assert [name for name in own if name[0] != "_" and f"{alias}.{name}(" not in source] == []


@pytest.mark.parametrize(
    "method",
    ["_replicate_for_data_parallel", "_load_from_state_dict", "_save_to_state_dict", "_apply"],
)
def test_methods_that_our_modules_override(method):
    assert callable(getattr(nn.Module, method))


def test_batch_norm_base():
    assert all(issubclass(c, private.BatchNorm) for c in (nn.BatchNorm2d, nn.SyncBatchNorm))


def test_pytree():
    assert private.pytree.tree_map_only(int, str, {"a": [1, 2.0]}) == {"a": ["1", 2.0]}


def test_dispatch_mode():
    class Watcher(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen, x = [], torch.ones(1)
    with Watcher():
        x.double()
    assert seen == [torch.ops.aten._to_copy.default]


def test_a_modules_dicts():
    layer = nn.BatchNorm1d(2)
    assert private.own_parameters(layer)["weight"] is layer.weight
    assert private.own_buffers(layer)["running_var"] is layer.running_var
    assert private.children(nn.Sequential(layer)) == {"0": layer}


def test_is_replica():
    assert private.is_replica(nn.ReLU()._replicate_for_data_parallel())
    assert not private.is_replica(nn.ReLU())


def test_override_calls(monkeypatch):
    monkeypatch.setattr(nn.Module, "_compiled_call_impl", vars(nn.Module)["_compiled_call_impl"])
    monkeypatch.setattr(private, "_choose_call", vars(private).get("_choose_call"), raising=False)
    chosen, other, one = nn.Identity(), nn.Identity(), torch.ones(())
    private.override_calls(lambda module: torch.neg if module is chosen else None)
    assert (chosen(one), other(one)) == (-1, 1)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_call_with_forward(is_hooked):
    module = nn.Identity()
    is_hooked and module.register_forward_hook(lambda _, __, y: y * 2)
    assert private.call_with_forward(module, torch.neg, (torch.ones(()),), {}) == -1 - is_hooked
    assert "forward" not in vars(module)


def test_is_intercepted():
    with FlopCounterMode(display=False):
        assert private.is_intercepted()
    with torch.autograd.set_detect_anomaly(True):
        assert private.is_intercepted()
    assert not private.is_intercepted()


def test_is_traced():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(1)
    assert private.is_traced(fake) and not private.is_traced(torch.ones(1))


def test_will_run():
    a, b = (torch.ones((), requires_grad=True) for _ in "ab")
    total, seen = a.neg() + b.neg(), []
    nodes = [node for node, _ in total.grad_fn.next_functions]
    total.register_hook(lambda _: seen.extend([private.will_run(node) for node in nodes]))
    torch.autograd.grad(total, a)
    assert seen == [True, False]


def test_saved_modes():
    restore = private.saved_modes()
    torch.no_grad().__enter__(), torch.autocast("cpu").__enter__()
    restore()
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_has_global_hooks():
    with nn.modules.module.register_module_forward_hook(print):
        assert private.has_global_hooks()
    assert not private.has_global_hooks()


def test_remove_hooks_of():
    module, owner = nn.ReLU(), []
    module.register_forward_hook(owner.insert, always_call=True)
    module.register_forward_pre_hook(owner.insert)
    private.remove_hooks_of(module, list)
    assert module(torch.ones(())) == 1 and not owner


def test_state_dict_metadata():
    state = nn.Sequential(nn.BatchNorm1d(1)).state_dict()
    assert private.state_dict_metadata(state, "0.") == {"version": 2}


def test_all_metadata():
    state = nn.Sequential(nn.BatchNorm1d(1)).state_dict()
    assert private.all_metadata(state) == {"": {"version": 1}, "0": {"version": 2}}


def test_has_own_loading():
    assert private.has_own_loading(nn.BatchNorm1d(1))
    for kind in "pre", "post":
        module = nn.ReLU()
        assert not private.has_own_loading(module)
        getattr(module, f"register_load_state_dict_{kind}_hook")(print)
        assert private.has_own_loading(module)


def test_names_that_pickles_may_use():
    assert private.names_for_weights_only()["torch.Size"] is torch.Size
    assert {"Metadata", "_StorageInfo"} <= {
        c.__name__ for c in private.names_in_dcp_index().values()
    }


def test_foreach_norm():
    (norm,) = private.foreach_norm([torch.tensor([3.0, 4.0])], torch.float64)
    assert norm == 5 and norm.dtype == torch.float64


def test_is_flattened_by_fsdp():
    from torch.distributed.fsdp._common_utils import _set_fsdp_flattened

    parameter = nn.Parameter(torch.ones(1))
    assert not private.is_flattened_by_fsdp(parameter)
    _set_fsdp_flattened(parameter)
    assert private.is_flattened_by_fsdp(parameter)


@pytest.mark.parametrize("keeps", [False, True])
def test_what_a_backward_pass_tells(keeps):
    def look(_):
        assert private.is_in_backward() and private.backward_id() >= 0
        seen.append((private.wants_all_gradients(), private.keeps_graph()))
        private.after_backward(lambda: seen.append("after"))

    x, seen = torch.ones((), requires_grad=True), []
    first, second = x.neg(), x.neg()
    first.register_hook(look), second.register_hook(look)
    first.backward(retain_graph=keeps)
    torch.autograd.grad(second, x)
    assert seen == [(True, keeps), "after", (False, False), "after"]
    assert not private.is_in_backward() and private.backward_id() == -1


def test_node_numbers():
    x, seen = torch.ones((), requires_grad=True), []
    number, y = private.next_node_number(), x.neg()
    y.register_hook(lambda _: seen.append(private.running_node_number()))
    y.backward()
    assert seen == [number] and private.next_node_number() == number + 1
    assert private.running_node_number() is None


def test_set_turn():
    early, late, seen = *(torch.ones((), requires_grad=True) for _ in range(2)), []
    total = early.neg() + late.neg()
    for leaf in early, late:
        leaf.register_post_accumulate_grad_hook(seen.append)
    private.set_turn(torch.autograd.graph.get_gradient_edge(late).node, 0)
    total.backward()
    assert seen[0] is early


def test_has_saved_tensor_hooks():
    with torch.autograd.graph.saved_tensors_hooks(abs, id):
        assert private.has_saved_tensor_hooks()
    assert not private.has_saved_tensor_hooks()


def test_inside_a_batched_backward():
    def look(gradient):
        with private.outside_vmap():
            seen.append((private.has_storage(gradient), torch.rand(2).shape))

    x, seen = torch.ones(3, requires_grad=True), []
    x.register_hook(look)
    torch.autograd.grad(x.neg(), x, torch.eye(3), is_grads_batched=True)
    assert seen == [(False, (2,))] and private.has_storage(x)


def test_an_ops_parts():
    op = torch.ops.aten.neg.default
    assert private.bare_op(op)(torch.ones(())) == -1
    assert private.schema_of(op).name == "aten::neg" and private.schema_of(abs) is None
    assert private.named_arguments(op, [3]) == {"self": 3}


def test_assert_async():
    with pytest.raises(RuntimeError, match="the cause"):
        private.assert_async(torch.tensor(False), "the cause")


def test_foreach_mul():
    private.foreach_mul_(tensors := [torch.ones(()), torch.ones(())], torch.tensor(2.0))
    assert tensors == [2, 2]


def test_foreach_copy_add_and_clone():
    clones = private.foreach_clone(sources := [torch.ones(()) for _ in range(3)])
    private.foreach_copy_(sources, [torch.tensor(2.0)] * 3)
    private.foreach_add_(sources, clones)
    assert (sources, list(clones)) == ([3] * 3, [1] * 3)


def test_version():
    x = torch.ones(2)
    x[:1].neg_()
    assert private.version(x) == 1


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_have_hooks(register):
    x = torch.ones((), requires_grad=True)
    with getattr(x, register)(print):
        assert private.have_hooks([torch.ones(()), x])
    assert not private.have_hooks([torch.ones(()), x])


def test_bare_apply():
    class Negate(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: -x)

    x = torch.ones((), requires_grad=True)
    private.bare_apply(Negate)(x).backward()
    assert x.grad == -1


def test_wrap_compiled_graphs():
    def negated(graph, compile_it):
        run = compile_it()
        return lambda *inputs: [-run(*inputs)[0]]

    ours, other = (torch.compile(nn.Tanh(), backend="eager") for _ in range(2))
    assert dynamo.is_compiled(ours) and not dynamo.is_compiled(nn.Tanh())
    dynamo.wrap_compiled_graphs(ours, negated)
    x = torch.ones(())
    assert other(x) == x.tanh() == -ours(x) and other(x) > 0


def under(callback, function, *args):
    dynamo.never_trace(dynamo.set_callback)
    outer = dynamo.set_callback(callback)
    try:
        return function(*args)
    finally:
        dynamo.set_callback(outer)


@pytest.mark.parametrize("with_callees", [False, True])
def test_a_callback_is_asked_about_frames(with_callees):
    def inner():
        pass

    def hidden():
        inner()

    def outer():
        hidden()

    def note(frame, *_):
        seen.append(frame.f_code.co_name)
        return dynamo.run_as_written(with_callees)

    seen = []
    dynamo.never_trace(hidden)
    for _ in range(2):
        under(note, outer)
    assert seen == 2 * ["outer", "inner"][: 2 - with_callees] and dynamo.callback() is None


def traced(function, x, dynamic=False):
    def keep(module, _):
        assert dynamo.is_tracing()
        nodes.extend(module.graph.nodes)
        return lambda *_: [x]

    def on_frame(*request):
        if request[0].f_code is not function.__code__:
            return dynamo.run_as_written(True)
        return dynamo.trace(keep, request, whole=True, dynamic=dynamic, dry=False)

    nodes = []
    under(on_frame, function, x)
    return nodes


def test_trace_shows_modes_checkpoints_and_sizes():
    def function(x):
        with torch.no_grad(), torch.autocast("cpu"):
            x = x @ x
        return checkpoint(torch.sin, x, use_reentrant=False)

    nodes = traced(function, torch.ones(3, 3), dynamic=True)
    (call,) = [node for node in nodes if dynamo.is_higher_order(node)]
    assert dynamo.is_checkpoint(call) and dynamo.CHECKPOINTED in call.args[-1].meta
    size = next(node for node in nodes if node.op == "placeholder").meta["example_value"]
    assert isinstance(size, torch.SymInt) and dynamo.hint(size) == 3
    assert sum(dynamo.switches_mode(node) for node in nodes) == 4 and not dynamo.is_tracing()


def test_a_break_tells_its_line():
    def function(x):
        return x if x.sum() else -x

    with pytest.raises(Exception, match="branching") as raised:
        traced(function, torch.ones(3))
    assert dynamo.user_stack(raised.value)[-1].lineno == function.__code__.co_firstlineno + 1


@pytest.mark.slow
def test_add_pre_grad_pass():
    from torch._inductor import config
    from torch._inductor.fx_passes.pre_grad import pre_grad_passes

    theirs, ours = [], []
    with config.patch(pre_grad_custom_pass=lambda graph: theirs.append(graph)):
        for function in [ours.append] * 2:
            private.add_pre_grad_pass(function, __file__)
        pre_grad_passes(torch.fx.symbolic_trace(nn.ReLU()), [torch.ones(1)])
    assert len(theirs) == len(ours) == 1


def test_a_pre_grad_pass_goes_into_the_compilers_cache_key():
    from torch._inductor import config

    with config.patch(pre_grad_custom_pass=None):
        private.add_pre_grad_pass(print, __file__)
        (digest,) = config.pre_grad_custom_pass.uuid()
        assert digest in pickle.dumps(config.pre_grad_custom_pass)


def test_storage_at():
    x = torch.zeros(4)
    torch.empty(0).set_(private.storage_at(x.untyped_storage()), 0, (4,), (1,)).fill_(1)
    assert x.sum() == 4


@pytest.mark.gpu
def test_stop_allocating_to_pool():
    with pytest.raises(RuntimeError, match="not currently recording"):
        private.stop_allocating_to_pool(torch.ones(1).cuda().device, torch.cuda.graph_pool_handle())


def test_sparse_entries():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True)
    assert [part.tolist() for part in private.sparse_entries(tensor)] == [[[1, 1]], [2.0, 3.0]]


def test_wrapper_tensor():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: torch.ones(()))

    wrapper = private.wrapper_tensor(Wrapper, (2, 3), torch.int8, "cpu")
    assert (wrapper.shape, wrapper.dtype) == ((2, 3), torch.int8)
    assert type(wrapper.neg()) is torch.Tensor
    leaf = private.wrapper_tensor(Wrapper, (), torch.float32, "cpu", OrderedDict({0: torch.neg}))
    torch.autograd.backward(leaf, torch.ones(()))
    assert leaf.grad == -1


def _finds_a_group_while_it_lives():
    group = dist.new_group()
    assert private.group_by_name(group.group_name) is group and private.is_alive(group)
    assert private.timeout_of(dist.group.WORLD, torch.device("cpu")) == 120
    assert private.communicator(group, torch.device("cpu")) == 0
    assert not private.has_failed(group, torch.device("cpu"))
    private.before_group_ends((calls := []).append, ["shutdown", "abort"])
    group.abort()
    dist.destroy_process_group(group)
    assert not private.is_alive(group) and calls == [group, group]


def test_groups(ranks):
    ranks(2).run(_finds_a_group_while_it_lives)


def _sees_what_ddp_averages():
    model, seen = nn.Linear(1, 1), []
    model.register_forward_hook(lambda *_: seen.extend(private.parameters_of_running_ddp()))
    wrapper = nn.Sequential(model)
    private.ignore_in_ddp(wrapper, ["0.bias"])
    ddp = DistributedDataParallel(wrapper)
    ddp(torch.ones(1))
    assert private.divide_whole_buckets(ddp) and not private.divide_whole_buckets(ddp)
    assert private.divides_by_all_ranks(ddp) and private.running_ddp() is None
    ddp.join(divide_by_initial_world_size=False)
    assert not private.divides_by_all_ranks(ddp)
    assert list(map(id, seen)) == [id(model.weight)] and not private.parameters_of_running_ddp()
    assert list(map(id, private.parameters_of_ddp(ddp))) == [id(model.weight)]


def test_ddp(ranks):
    ranks(2).run(_sees_what_ddp_averages)


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a torch with NCCL")
def test_shows_communicators():
    assert private.shows_communicators()


def _reads_the_communicator():
    dist.all_reduce(x := torch.ones(1, device="cuda"))
    return private.communicator(dist.group.WORLD, x.device), private.timeout_of(dist.group.WORLD)


@pytest.mark.gpu
def test_communicator(ranks):
    ((address, timeout),) = ranks(1, "nccl").run(_reads_the_communicator)
    assert address and timeout == 120


@pytest.mark.slow
def test_size_guards():
    class Branches(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 4 else x * 2

    shapes = [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(Branches(), (torch.ones(8),), dynamic_shapes=shapes)
    example = next(iter(program.graph.nodes)).meta["val"]
    ((rule, file, _),) = private.size_guards(example)
    assert (rule, file) == (f"({example.shape[0]} % 4) == 0", __file__)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_script():
    compiled = private.script(nn.ReLU())
    assert "aten::relu" in str(compiled.inlined_graph)


def _passes_ddp():
    class Spared(nn.SyncBatchNorm):
        pass

    private.let_ddp_take_on_cpu(Spared)
    wrapped = DistributedDataParallel(Spared(3))
    with pytest.raises(ValueError, match="only work with GPU"):
        DistributedDataParallel(nn.SyncBatchNorm(3))
    join = wrapped.join()
    assert private.joinables(join) == [wrapped]
    private.throw_on_early_termination(join)
    assert wrapped._join_config.throw_on_early_termination


def test_let_ddp_take_on_cpu_and_join(ranks):
    ranks(2).run(_passes_ddp)


def test_answer_fuse_modules():
    class Norm(nn.BatchNorm1d):
        pass

    private.answer_fuse_modules(Norm, lambda is_qat, linear, norm: nn.Tanh())
    model = torch.ao.quantization.fuse_modules(nn.Sequential(nn.Linear(3, 3), Norm(3)), ["0", "1"])
    assert type(model[0]) is nn.Tanh


def test_transforms():
    seen = []

    def look(x):
        seen.append((private.is_in_torch_func(), private.is_transformed()))
        return x.sum()

    look(torch.ones(1)), torch.func.grad(look)(torch.ones(1))
    assert seen == [(False, False), (True, True)]


def test_replica_outcomes():
    def wait_for_the_other():
        while not private.replica_outcomes():
            time.sleep(0.01)
        with pytest.raises(ZeroDivisionError):
            private.replica_outcomes()[1].reraise()

    with pytest.raises(ZeroDivisionError):
        apply_in_threads([wait_for_the_other, lambda: 1 / 0], [(), ()])
