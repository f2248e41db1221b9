import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.trainops.loss.reference import place

MANUAL = Path(__file__).parents[3] / "docs" / "sharded-classifier.md"


def run_examples(folder):
    rank, world_size = place()
    hidden, vocabulary, tokens = torch.randn(2, 3, 4), torch.randn(9, 4), torch.randint(9, (2, 3))
    names = {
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
    losses = []
    for example in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL):
        exec(example, names)
        losses.append(names["loss"])
    assert names["epoch"] == 3 and names["classes"].shape == (2 + rank, 5)
    logits = hidden @ vocabulary.T
    torch.testing.assert_close(losses[-2], F.cross_entropy(logits.mT, tokens, label_smoothing=0.1))
    torch.testing.assert_close(losses[-1], F.cross_entropy(logits[0], tokens[0]))


@pytest.mark.slow
def test_the_manuals_examples_run(ranks, tmp_path):
    ranks(2).run(run_examples, tmp_path)
