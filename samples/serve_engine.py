"""From a checkpoint to an engine that answers requests. Run `make demo` first, for the checkpoint.

    python samples/serve_engine.py outputs/digits.pt

Building works anywhere with tensorrt-rtx. Serving needs a GPU that the installed TensorRT supports.
"""

import argparse
import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor

import trainops_export

MODEL = f"{Path(__file__).with_name('digits.py')}:make_model"
LARGEST_BATCH = 64


def deploy(checkpoint: Path, engine_path: Path, images: Tensor) -> None:
    model = trainops_export.load_model(MODEL)
    trainops_export.load_weights(model, checkpoint)
    report = trainops_export.export(
        model,
        images[:1],
        engine_path.with_suffix(".onnx"),
        precision="fp16",
        data=images,
        engine=engine_path,
        engine_options={"batch": (1, 16, LARGEST_BATCH)},
    )
    print(report)


def serve(engine_path: Path, requests: list[Tensor]) -> list[Tensor]:
    with trainops_export.Engine(engine_path) as engine:
        return [engine(images)["output"].argmax(1) for images in requests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    checkpoint = parser.parse_args().checkpoint
    engine_path = checkpoint.with_name(f"{checkpoint.stem}-fp16.engine")
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    try:
        deploy(checkpoint, engine_path, images[:256])
        answers = torch.cat(serve(engine_path, list(images.split(LARGEST_BATCH))))
    except trainops_export.ExportError as error:
        print(f"Not served: {error}", file=sys.stderr)
        sys.exit(2)
    right = (answers == torch.tensor(digits.target)).sum()
    print(f"Served {len(answers)} images, of which {right} were read correctly.")


if __name__ == "__main__":
    main()
