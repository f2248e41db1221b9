"""The loss in the epilogue: the plain stages on a CPU, the kernels on a GPU or interpreted."""

import copy
import itertools
import math
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import trainops
from tests.interpreter import run_interpreted
from tests.trainops.batchnorm.reference import lay_out
from tests.trainops.head import test_classifier, test_recipes, test_sampling
from tests.trainops.loss import reference
from tests.trainops.loss.reference import exact, own_classes, own_rows, relative_error, run_on
from trainops import ArcFace, CosFace, ShardedClassifier
from trainops.head._chunks import Projection
from trainops.head.epilogue import _choice, _passes

CLASSES, WIDTH = 900, 16  # on three ranks too, the probe sees only a part of a shard
LATE = [280, 580, 899]  # which no probe sees
SMOOTH = {"label_smoothing": 0.1, "z_loss": 0.01}
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 1e-2}


@pytest.fixture(autouse=True)
def skip_other_gpus(request):
    is_on_gpu = request.node.get_closest_marker("gpu")
    if is_on_gpu and _choice.target_of(torch.device("cuda")) not in _choice.TARGETS:
        pytest.skip("the kernels are for Hopper")


@contextmanager
def switched_on(device):
    """Also fails unless some step in it took the path."""
    op, target = _passes.epilogue_statistics, _choice.target_of(torch.device(device))
    with (
        patch.multiple(_choice, TARGETS=frozenset({target}), SMALLEST_PRODUCT=1),
        patch.object(_passes, "_chunks", wraps=_passes._chunks) as chunks,
    ):
        yield
    assert chunks.called, f"no step reached {op}"


def hard_cases():
    """Options, features, labels, weight and bias. bfloat16 holds every value exactly."""

    def draw(rows=12, width=WIDTH, **options):
        features, weight = torch.randn(rows, width), torch.randn(CLASSES, width) / 4
        target = torch.randint(CLASSES, (rows,))
        target[:4] = torch.tensor([0, CLASSES - 1, 299, 300])  # the ends, and a border of ranks
        target[4:7] = torch.tensor([-100, 450, 450])
        bias = torch.randn(CLASSES).bfloat16() if options.get("bias") else None
        return options, features.bfloat16(), target, weight.bfloat16(), bias

    def shifted(rows, classes, by, **options):
        """Adds `by` to the logits of these rows and classes."""
        case = _, features, _, weight, _ = draw(**options)
        features[:, 0], weight[:, 0] = 0, 0
        features[rows, 0], weight[classes, 0] = by, 1
        return case

    yield "plain", draw()
    yield "a ragged width, many rows", draw(70, 24, bias=True, **SMOOTH)
    yield "class weights", draw(class_weight=torch.arange(CLASSES) % 4 / 2, **SMOOTH)
    yield "an ignored class", draw(ignore_index=450, margin=ArcFace(), **SMOOTH)
    for by in 60, 85, 200:  # inside the window, outside it, and outside bfloat16's range
        yield f"the true class {by} below the top", shifted([0, 4, 9], LATE[1], by)
    yield "the top among the probed", shifted([1, 2], 5, 200)
    yield "the true class far on top", shifted([1], CLASSES - 1, 200, label_smoothing=0.1)
    yield "every logit far below 0", shifted([0, 8], slice(None), -200)
    yield "the probed far below the rest", shifted([0, 8], slice(256), -200)

    case = *_, target, _, bias = draw(bias=True)
    bias[:600], target[target >= 0] = -math.inf, 700  # whole tiles, probes and shards
    yield "masked classes", case
    case = _, features, target, weight, bias = draw(bias=True, z_loss=0.5)
    target[target >= 0], bias[:], bias[700] = 700, -60, 0
    features[:, 0], weight[700], weight[700, 0] = 1, 0, -1  # so 1 + 2 * z_loss * logsumexp is 0
    yield "a z-loss that cancels the softmax's term", case
    case = draw()
    case[2].fill_(-100)
    yield "every label ignored", case
    for margin in ArcFace(96.0), CosFace(256.0, 1.5):
        case = _, features, _, weight, _ = draw(margin=margin)
        weight[0], weight[LATE[0]] = features[0] + weight[0], features[2]
        yield f"a scale of {margin.scale}", case


def check_case(device, batches, name, case, dtype, backend=None, **more):
    options, features, target, weight, bias = case
    target = target.where(target >= 0, options.get("ignore_index", -100))
    head = ShardedClassifier(weight.shape[1], CLASSES, dtype=dtype, **options, **more).to(device)
    head.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    whole = [exact(t.to(device)) for t in (features, weight, bias) if t is not None]
    target, mine = target.to(device), own_rows([len(target) - sum(batches), *batches])
    logits = reference.head_logits(*whole, margin=head.margin, target=target)
    if head.margin and dtype == torch.bfloat16:  # a scale of 256 magnifies the operands' rounding
        units = head.margin.scale * F.normalize(whole[0]), F.normalize(whole[1])
        rounded = [unit + (unit.to(dtype) - unit).detach() for unit in units]
        own = reference.head_logits(rounded[0], whole[1], None, head.margin, target)
        own_cells = target[:, None] == torch.arange(CLASSES, device=device)
        logits = own.where(own_cells, rounded[0] @ rounded[1].T)
    names = ("ignore_index", "label_smoothing", "z_loss")
    expected = reference.cross_entropy(
        logits, target, weight=head.class_weight, **{n: getattr(head, n) for n in names}
    )
    (3 * expected).backward()

    own = features[mine].to(device, dtype).requires_grad_()
    loss = (torch.compile(head, backend=backend, fullgraph=True) if backend else head)(
        own, target[mine]
    )
    tolerance = TOLERANCES[dtype]
    assert relative_error(loss, expected) < tolerance, name
    for is_last in False, True:  # a second backward finds what the first left
        gradients = torch.autograd.grad(
            3 * loss, [own, *head.parameters()], retain_graph=not (is_last or backend)
        )
        wanted = (len(batches) + 1) * whole[0].grad
        # Row by row, so that none can vanish behind the others.
        errors, sizes = (gradients[0] - wanted[mine]).norm(dim=1), wanted[mine].norm(dim=1)
        assert (errors <= tolerance * (sizes + 1e-3 * wanted.norm())).all(), name
        for got, full in zip(gradients[1:], whole[1:], strict=True):
            error = (got - full.grad[own_classes(CLASSES)]).norm()
            assert error <= tolerance * full.grad.norm(), name
        if backend:
            break


def every_case(device, batches, dtypes, workspaces=(None, 24_000)):
    """`batches` are those of the ranks after the first, which takes the other rows."""
    with switched_on(device):
        for (name, case), dtype, size in itertools.product(hard_cases(), dtypes, workspaces):
            size = size and size * dtype.itemsize // 4
            check_case(device, batches, name, case, dtype, max_workspace_bytes=size)


@pytest.mark.parametrize(
    ("batches", "dtypes"),
    [([], [torch.bfloat16, torch.float64]), ([5], [torch.bfloat16]), ([0, 4], [torch.float64])],
    ids=["1 rank", "2 ranks", "3 ranks"],
)
@pytest.mark.slow
def test_hard_cases_equal_torch(ranks_on_device, device, batches, dtypes):
    dtypes = [torch.bfloat16] if device == "cuda" else dtypes
    run_on(ranks_on_device, len(batches) + 1, every_case, device, batches, dtypes)


def as_the_other_path_is_tested():
    with switched_on("cpu"):
        test_classifier.every_kind("cpu", [3, 1, 2], 2)  # an empty shard takes the other path
        test_sampling.sampled_step("cpu", [3, 0, 6], 201, 0.25)
        for name in test_recipes.RECIPES:
            test_recipes.check("cpu", [5, 0, 3], name, max_workspace_bytes=2000, max_batch_size=5)
        with pytest.raises(IndexError, match="label 4 is outside"):
            ShardedClassifier(3, 4)(torch.ones(1, 3), torch.tensor([4 * (dist.get_rank() == 1)]))


@pytest.mark.slow
def test_recipes_sampling_and_bad_labels(ranks):
    ranks(3).run(as_the_other_path_is_tested)


@pytest.mark.parametrize(
    ("shape", "workspace", "expected"),
    [
        ((8192, 2048, 131_072), None, True),
        ((8192, 2048, 131_072), 2 << 30, True),
        ((8192, 2048, 131_072), 128 << 20, False),
        ((1024, 512, 1_000_000), None, True),
        ((1024, 512, 1_000_000), 1 << 30, True),
        ((1024, 512, 1_000_000), 256 << 20, False),
        ((1024, 512, 300_000), None, False),
    ],
)
def test_only_long_products_take_it(shape, workspace, expected):
    rows, width, classes = shape
    operands = (torch.empty(n, width, dtype=torch.bfloat16, device="meta") for n in (rows, classes))
    with patch.object(_choice, "TARGETS", {"meta"}):
        projection = Projection(*operands, None, False, 1, None)
        assert _choice.serves(projection, workspace, False) == expected


def gathers():
    head = ShardedClassifier(4, 9, max_batch_size=2, max_workspace_bytes=64).eval()
    with switched_on("cpu"), profile(activities=[ProfilerActivity.CPU]) as profiler:
        head(torch.randn(2, 4), torch.arange(2)).backward()
    return sum(event.name == "gloo:all_gather" for event in profiler.events())


def test_the_statistics_take_one_all_gather(ranks):
    assert ranks(2).run(gathers) == [3, 3]  # after those of the features and the labels


def test_frozen_parts_and_evaluation(device):
    head = ShardedClassifier(16, 700, bias=True, device=device, dtype=torch.bfloat16)
    features, target = torch.randn(5, 16).to(head.weight), torch.arange(5, device=device) * 170
    parts = features, head.weight, head.bias
    inputs = [exact(part) for part in parts]
    logits = reference.head_logits(*inputs)
    expected = reference.cross_entropy(logits, target)
    with switched_on(device):
        for trained, wanted in zip(parts, torch.autograd.grad(expected, inputs), strict=True):
            for part in parts:
                part.requires_grad_(part is trained)
            head(features, target).backward()
            assert relative_error(trained.grad, wanted) < 1e-2
        with torch.inference_mode():
            assert relative_error(head(features, target), expected) < 1e-5
            labels = logits.argmax(1).where(target > 200, target)
            assert head(features, labels, return_accuracy=True)[1].item() == pytest.approx(0.6)


def test_autocast_and_a_ragged_end_of_classes(device):
    bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
    with switched_on(device):
        for types in (fp32, bf16), (fp32, fp16), (fp16, bf16):  # fp16 takes the other path
            for kind in test_classifier.KINDS[1:3]:
                test_classifier.check_step(device, [8], 1043, *types, width=8, **kind)


def test_only_rows_that_the_guess_missed_are_redone():
    forms, form = [], _passes.form_of
    with (
        switched_on("cpu"),
        patch.object(_passes, "form_of", lambda *a: forms.append(form(*a)) or forms[-1]),
    ):
        stale = {}
        for name, case in hard_cases():
            if "below" in name or name == "plain":
                check_case("cpu", [], name, case, torch.float32)
                stale[name] = forms[-2].is_stale.nonzero().flatten().tolist()
    assert list(stale.values()) == [[], [], [0, 9], [0, 9], [], [0, 8]]


@pytest.mark.slow
def test_the_workspace_bounds_the_memory(device):
    with switched_on(device):
        autocast = torch.bfloat16 if device == "cuda" else None  # the plain stages widen a chunk
        test_classifier.check_workspace(device, {"margin": ArcFace()}, autocast)


@pytest.mark.slow
def test_compiles_as_one_graph(device):
    cases, op = dict(hard_cases()), "epilogue_gradients"
    ways = [("the true class 200 below the top", None), ("an ignored class", 24_000)]
    backend = "inductor" if device == "cuda" else "aot_eager"
    with switched_on(device):
        for name, workspace in ways:
            torch.compiler.reset()
            with profile(activities=[ProfilerActivity.CPU]) as profiler:
                arguments = name, cases[name], torch.bfloat16, backend
                check_case(device, [], *arguments, max_workspace_bytes=workspace)
            assert any(event.name.endswith(op) for event in profiler.events())
    torch.compiler.reset()


def interpreted():
    from trainops.head.epilogue import _kernels

    with patch.object(_choice, "takes_kernels", lambda _: True):
        _kernels.TILES["narrow"] = _kernels.Tile(32, 256, 16, 1, 1)  # several along each axis
        torch.manual_seed(0)
        every_case("cpu", [], [torch.float32], [None])
        cases = dict(hard_cases())
        with switched_on("cpu"):
            for name in "class weights", "a scale of 256.0":
                check_case("cpu", [], name, cases[name], torch.float32, max_workspace_bytes=60_000)


@pytest.mark.slow
def test_the_kernels_in_tritons_interpreter():
    run_interpreted(interpreted)


@pytest.mark.gpu
@pytest.mark.memcheck
def test_kernels_on_misaligned_operands():
    features, weight = (
        lay_out(torch.randn(n, 24).cuda().bfloat16(), "misaligned") for n in (9, 300)
    )
    head = ShardedClassifier(24, 300, weight=torch.nn.Parameter(weight))
    target, inputs = torch.arange(9, device="cuda") * 37, [exact(features), exact(weight)]
    expected = reference.cross_entropy(reference.head_logits(*inputs), target)
    with switched_on("cuda"):
        found = torch.autograd.grad(
            head(features.requires_grad_(), target), [features, head.weight]
        )
    for got, wanted in zip(found, torch.autograd.grad(expected, inputs), strict=True):
        assert relative_error(got, wanted) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("workspace", [None, 300 << 20])
@pytest.mark.parametrize("kind", [{}, {"margin": ArcFace(16.0), **SMOOTH}], ids=["linear", "arc"])
def test_many_tiles_under_autocast(kind, workspace):
    """Of rows, more than run side by side; of classes, a ragged end."""
    options = {"width": 512, "max_workspace_bytes": workspace, **kind}
    with switched_on("cuda"):
        test_classifier.check_step(
            "cuda", [2200], 140_003, torch.float32, torch.bfloat16, **options
        )


@pytest.mark.gpu
def test_a_label_in_the_last_of_over_two_billion_cells():
    rows, classes = 42_731, 50_257
    head = ShardedClassifier(16, classes, reduction="none", device="cuda", dtype=torch.bfloat16)
    features = torch.randn(rows, 16).to(head.weight).requires_grad_()
    target = torch.full((rows,), classes - 1, device="cuda")
    with switched_on("cuda"):
        loss = head(features, target)[-1]
        loss.backward()
    last, weight = exact(features[-1:]), exact(head.weight)
    expected = reference.cross_entropy(last @ weight.T, target[-1:])
    expected.backward()
    assert relative_error(loss, expected) < 1e-5 and not features.grad[:-1].any()
    assert relative_error(features.grad[-1:], last.grad) < 1e-2
    assert relative_error(head.weight.grad, weight.grad) < 1e-2


def captured_steps():
    options = {"margin": ArcFace(), "max_batch_size": 40, "max_workspace_bytes": 200_000, **SMOOTH}
    first, results = ShardedClassifier(WIDTH, 3000, device="cuda", **options), []
    for is_captured in False, True:
        torch.manual_seed(dist.get_rank())
        head = copy.deepcopy(first)
        optimizer = torch.optim.SGD(head.parameters(), 0.1, momentum=0.9)

        def step(features, labels, head=head, optimizer=optimizer):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = head(features, labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        run = trainops.capture_step(step, head, optimizer, strict=True) if is_captured else step
        with switched_on("cuda"):
            batches = ((torch.randn(40, WIDTH), torch.randint(3000, (40,))) for _ in range(30))
            results.append(([run(x.cuda(), y.cuda()) for x, y in batches], head.weight))
    assert run.stats.replays > 10
    torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_a_captured_step_equals_the_eager_loop(ranks):
    ranks(2, "nccl").run(captured_steps)
