import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh

import trainops
from tests import manual
from tests.trainops.loss.reference import head_logits, place

PAGES = "sharded-classifier.md", "checkpoints.md", "recipes.md", "language-models.md"


def run_page(page, names):
    """Yields after each example."""
    for example in manual.examples(f"docs/{page}", names["edition"], "python"):
        exec(example, names)
        yield names["loss"]


def run_examples(folder, edition):
    rank, world_size = place()
    hidden, vocabulary, tokens = torch.randn(2, 3, 4), torch.randn(9, 4), torch.randint(9, (2, 3))
    names = {
        "edition": edition,
        "device": torch.device("cpu"),
        "backbone": torch.nn.Linear(4, 512),
        "num_classes": 9,
        "batches": [(torch.randn(2 + rank, 4), torch.randint(9, (2 + rank,)))],
        "folder": folder,
        "rank": rank,
        "world_size": world_size,
        "hidden": hidden,
        "vocabulary": vocabulary,
        "tokens": tokens,
        "compute_loss": True,
        "fp16": False,
        "onehot_parts": [part.to_sparse() for part in F.one_hot(tokens[0], 9).chunk(2, 1)],
        "logit_parts": (hidden[0] @ vocabulary.T).chunk(2, 1),
    }
    losses = list(run_page("sharded-classifier.md", names))
    assert names["classes"].shape == (2 + rank, 5)
    logits = hidden @ vocabulary.T
    torch.testing.assert_close(losses[-2], F.cross_entropy(logits.mT, tokens, label_smoothing=0.1))
    torch.testing.assert_close(losses[-1], F.cross_entropy(logits[0], tokens[0]))

    trained, names["new_backbone"] = names["head"].gather().weight, torch.nn.Linear(4, 512)
    torch.manual_seed(0)  # the ranks have drawn batches of different sizes
    names["linear"] = torch.nn.Linear(512, 9, bias=False)
    list(run_page("checkpoints.md", names))
    assert names["epoch"] == 3 and torch.equal(names["state"]["head.weight"], trained)
    assert torch.equal(names["new_backbone"].weight, names["backbone"].weight)
    assert torch.equal(names["new_head"].gather().weight[[0, 2]], trained[[7, 4]])
    assert torch.equal(names["classifier"].weight, names["linear"].weight)

    features, labels = hidden[0].double(), tokens[0]
    names |= {"features": features, "labels": labels, "share": 0.3, "step": 250}
    examples = run_page("recipes.md", names)
    mixed, logits = next(examples), names["head"].gather()(features)
    parts = [F.cross_entropy(logits, each) for each in (labels, labels.flip(0))]
    torch.testing.assert_close(mixed, 0.3 * parts[0] + 0.7 * parts[1])
    warm, whole = next(examples), names["head"].gather()
    logits = head_logits(features, whole.weight, None, trainops.ArcFace(64, 0.125), labels)
    torch.testing.assert_close(warm, F.cross_entropy(logits, labels))
    next(examples)
    assert names["accuracy"] == (whole(features).argmax(1) == labels).double().mean()

    names["trunk"] = torch.nn.Identity()
    names["mesh"] = init_device_mesh("cpu", (world_size,))
    tied, parallel, _ = run_page("language-models.md", names)
    table = names["head"].gather().weight
    torch.testing.assert_close(
        tied, F.cross_entropy((table[tokens[:, :-1]] @ table.T).mT, tokens[:, 1:])
    )
    logits = hidden @ names["output"].weight.full_tensor().T
    torch.testing.assert_close(parallel, F.cross_entropy(logits.mT, tokens))
    assert names["centres"].state_dict()["weight"].shape == (9, 4)


@pytest.mark.slow
@manual.each_edition(*(f"docs/{page}" for page in PAGES))
def test_the_manuals_examples_run(ranks, tmp_path, edition):
    ranks(2).run(run_examples, tmp_path, edition)
