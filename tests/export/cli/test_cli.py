import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import trainops_export
from tests.export.models import assert_computes, operators, small_net, write_classes
from trainops_export.cli import app

NET = "tests.export.models:small_net"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("TRAINOPS_DEBUG", raising=False)


def trainops(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.mark.slow
def test_pretrained_resnet18_in_a_process_of_its_own(tmp_path):
    line = "export timm:resnet18.a1_in1k --input 1x3x224x224 -o r18.onnx"
    assert f"trainops {line}" in (Path(__file__).parents[3] / "README.md").read_text()
    command = [sys.executable, "-m", "trainops_export", *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "20 folded, 0 kept" in result.stdout and "Parity: passed" in result.stdout
    assert "never updated" not in result.stdout
    assert "BatchNormalization" not in operators("r18.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["r18.onnx"]


@pytest.mark.slow
def test_export_fold_and_verify_from_a_checkpoint(tmp_path):
    torch.manual_seed(5)
    model = small_net(7)
    torch.save({"model": torch.nn.DataParallel(model).state_dict()}, "run.pth")
    np.save("data.npy", np.random.default_rng(0).normal(size=(20, 3, 8, 8)))
    source = f"{NET} --arg classes=7 --weights run.pth"

    result = trainops(f"export {source} --data data.npy --batch-norm keep -o kept.onnx")
    assert (result.exit_code, operators("kept.onnx")["BatchNormalization"]) == (0, 2)
    assert "on 20 samples" in result.stdout and "100.00%" in result.stdout

    result = trainops("fold kept.onnx -o folded.onnx --report fold.html --verbose")
    assert result.exit_code == 0 and "into conv2" in result.stdout
    assert_computes("folded.onnx", model, torch.randn(3, 3, 8, 8))
    assert trainops(f"verify {source} folded.onnx").exit_code == 0

    model.bn2.running_var[0] *= 1.02
    torch.save(model.state_dict(), "run.pth")
    result = trainops(f"verify {source} folded.onnx --report v.json --report v.html")
    assert result.exit_code == 1 and "the first that differs is bn2" in result.stdout
    assert json.loads((tmp_path / "v.json").read_text())["first_divergence"] == "bn2"
    assert "<svg" in (tmp_path / "v.html").read_text()


@pytest.mark.slow
def test_a_pt2_file_with_other_weights():
    torch.export.save(torch.export.export(small_net(), (torch.randn(2, 3, 8, 8),)), "net.pt2")
    model = small_net()
    torch.save(model.state_dict(), "run.pt")
    result = trainops("export net.pt2 --weights run.pt -o net.onnx")
    assert result.exit_code == 0 and "fixes the batch size" in result.stdout
    assert_computes("net.onnx", model, torch.randn(2, 3, 8, 8))


@pytest.mark.slow
def test_failed_parity_is_exit_1_with_a_report_and_the_old_file(tmp_path):
    (tmp_path / "net.onnx").write_text("good")
    result = trainops(f"export {NET} --input 1,3,8,8 --tolerance 0 -o net.onnx --report r.json")
    assert result.exit_code == 1
    assert (tmp_path / "net.onnx").read_text() == "good"
    assert not trainops_export.load_report("r.json").passed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"export {NET} --input 1x3x8x8 --weights absent.pt", "absent.pt does not exist"),
        (f"export {NET} --input 1x3x8x8 --weights net.onnx", "net.onnx is an input"),
        (f"export {NET} --input 1x4x8x8", "The model fails on the input"),
        (f"export {NET} --input 9999x3x9999x9999", "limit"),
        ("export torch.nn:Upsample --arg scale_factor=999 --input 1x3x1200x1200", "needs about"),
        (f"export {NET} --input 1x3x8x8 --arg depth=3", "unexpected keyword argument 'depth'"),
        (f"export {NET} --input 1x3x8x8 --ema", "Add --weights"),
        (f"export {NET} --input 1x3x8x8 --batch 1:2:4", "Add --engine"),
        (f"export {NET} --input 1x3x8x8 --report r.txt", "must end in .json or .html"),
        (f"export {NET} --input 1x3x8x8 --report net.onnx/r.json", "Cannot write"),
        (f"export {NET} --input 1x3x8x8 --precision int4", "--precision"),
        (f"export {NET} --input 1x3x8x8 --engine e --batch 8:4:1", "MIN <= OPT <= MAX"),
        (f"export {NET} --input 1x3x8x8 --engine e --report e.json", "Two outputs"),
        (f"export {NET} --input 1x3x8x8 --engine net.onnx", "Two outputs"),
        (f"export {NET} --input 1x3x8x8 --mean 0.5", "need a folder"),
        ("export net.onnx --allow-pickle", "net.onnx is an input"),
        ("fold absent.onnx", "absent.onnx does not exist"),
    ],
)
def test_bad_input_is_exit_2_with_a_short_message(tmp_path, line, message):
    (tmp_path / "net.onnx").write_text("good")
    result = trainops(f"{line} -o net.onnx")
    assert result.exit_code == 2
    assert message in result.stderr and len(result.stderr) < 600
    assert [path.read_text() for path in tmp_path.iterdir()] == ["good"]


def test_help_loads_neither_torch_nor_a_runtime():
    check = "import sys, trainops_export.cli; assert not {'torch', 'onnxruntime'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_no_module_shadows_a_public_name():
    assert all(callable(getattr(trainops_export, name)) for name in trainops_export.__all__)


@pytest.mark.parametrize("model", ["mine.py:net", "mine:net"])
def test_the_models_own_code_is_never_overwritten(tmp_path, model):
    (tmp_path / "mine.py").write_text(code := "raise SystemExit")
    result = trainops(f"export {model} --input 1x3 -o mine.py")
    assert "mine.py is an input" in result.stderr and (tmp_path / "mine.py").read_text() == code


@pytest.mark.slow
def test_sigterm_leaves_no_scratch_files(tmp_path):
    code = (
        "import signal; from trainops_export.core._files import staged\n"
        "with staged('net.onnx') as draft:\n"
        "    draft.write_text('half'); signal.raise_signal(signal.SIGTERM)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGTERM
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_from_a_pickle_and_pictures_to_a_profile_and_a_repository(tmp_path):
    torch.save({"model": small_net(3).half()}, "whole.pt")
    write_classes(tmp_path / "pictures", ["cat", "dog", "eel"], 2)
    data = "--data pictures --input 1x3x8x8 --mean 0.4,0.5,0.6 --std 0.25"
    result = trainops(f"export whole.pt --allow-pickle {data} -o net.onnx --triton models")
    assert result.exit_code == 0, result.output
    assert "mean [0.4, 0.5, 0.6]" in result.stdout and "on 6 labelled samples" in result.stdout
    assert (tmp_path / "models/net/1/model.onnx").read_bytes() == Path("net.onnx").read_bytes()

    result = trainops("profile net.onnx net.onnx --batch 1,4 --seconds 0.01 --report p.json")
    assert result.exit_code == 0 and "conv2" in result.stdout
    profiles = trainops_export.load_report("p.json").artifacts
    assert [[timing.batch for timing in profile.timings] for profile in profiles] == [[1, 4]] * 2


@pytest.mark.slow
def test_the_verdict_leads_and_the_rows_wait_for_verbose(tmp_path):
    np.savez("data.npz", x=torch.randn(40, 3, 8, 8), labels=np.arange(40) % 5)
    line = f"export {NET} --data data.npz --precision int8 --target onnxruntime -o net.onnx"
    printed = trainops(f"{line} --report r.json --report r.html").stdout
    titles = [line.partition(":")[0] for line in printed.splitlines()[:4]]
    assert titles == ["Verdict", "Accuracy", "Size", "Latency"] and "ms in fp32" in printed
    report, page = trainops_export.load_report("r.json"), Path("r.html").read_text()
    assert "into conv2" not in printed and "into conv2" in report.to_text(verbose=True)
    assert report.versions["torch"] in torch.__version__ and report.versions["torch"] in page
    assert page.index("passed: net.onnx") < page.index("into conv2")


@pytest.mark.slow
def test_the_latency_of_a_file_for_a_gpu_is_marked_as_emulated():
    printed = trainops(f"export {NET} --input 1x3x8x8 --precision fp16 -o net.onnx").stdout
    (latency,) = (line for line in printed.splitlines() if line.startswith("Latency"))
    assert "ms in fp32" in latency and "only emulates" in latency
    assert trainops("fold net.onnx -o net.onnx").stdout.splitlines()[2].startswith("Size: ")
