import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torchvision import transforms

from tests.export.models import small_net, write_classes
from trainops_export import ExportError, ImageFolder, TensorSpec, load_model, verify
from trainops_export.load._samples import open_samples

pytestmark = pytest.mark.slow

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
STANDARD = transforms.Compose(
    [
        transforms.Resize(10),
        transforms.CenterCrop(8),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
)


def folder(path):
    return ImageFolder(path, mean=MEAN, std=STD, resize=10)


def read(data, model=None, size=8):
    samples = open_samples(data, [TensorSpec("x", "float32", ["n", 3, size, size])], model)
    return torch.cat([batch.inputs["x"][: batch.samples] for batch in samples.batches()]), samples


def test_every_kind_of_picture_is_read_as_torchvision_reads_it(tmp_path):
    kinds = {"a b.JPG": "RGB", "é.jpeg": "CMYK", "c.png": "P", "d.png": "RGBA", "e.bmp": "L"}
    (tmp_path / "k").mkdir()
    for index, (name, mode) in enumerate((kinds | {"f.webp": "RGB"}).items()):
        Image.fromarray(PIXELS[:, 3 * index :]).convert(mode).save(tmp_path / "k" / name)
    expected = torch.stack([x for x, _ in torchvision.datasets.ImageFolder(tmp_path, STANDARD)])
    for name in ".DS_Store", "Thumbs.db", "k/._a.jpg", "README":
        (tmp_path / name).write_text("no picture")
    actual, samples = read(folder(tmp_path))
    torch.testing.assert_close(actual, expected)
    assert "as no pictures: 4" in samples.notes[0]


def test_rotated_and_16_bit_pictures(tmp_path):
    grey, exif = PIXELS[..., 0], Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    expected = STANDARD(Image.fromarray(grey).convert("RGB"))
    torch.testing.assert_close(read(folder(tmp_path))[0], torch.stack([expected] * 2))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b""), r"x\.png is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), r"x\.png is empty, cut short"),
        (lambda path: Image.new("1", (9000, 9000)).save(path), r"x\.png has more than 67,108,864"),
        (lambda path: path.unlink(), "holds no pictures"),
    ],
)
def test_a_bad_picture_is_named(tmp_path, damage, message):
    Image.fromarray(PIXELS).save(tmp_path / "x.png")
    damage(tmp_path / "x.png")
    with pytest.raises(ExportError, match=message):
        read(folder(tmp_path))


def test_preprocessing_comes_from_the_model_and_flags_override_it(tmp_path):
    import transformers

    (picture := Image.fromarray(PIXELS)).save(tmp_path / "x.png")
    of_timm = timm.create_model("test_resnet")
    own = timm.data.create_transform(**timm.data.resolve_model_data_config(of_timm))(picture)
    of_torchvision = load_model("torchvision:squeezenet1_1", pretrained=False)
    preset = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    processor = transformers.ViTImageProcessor(size={"height": 9, "width": 9}, image_mean=MEAN)
    processor.save_pretrained(tmp_path / ".hub")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path / ".hub")
    for model, expected, name in [
        (of_timm, own, "timm's"),
        (of_torchvision, preset(picture), "torchvision's"),
        (
            load_model(f"hf:{tmp_path}/.hub"),
            processor(picture)["pixel_values"][0],
            "Hugging Face's",
        ),
    ]:
        actual, samples = read(tmp_path, model, expected.shape[-1])
        torch.testing.assert_close(actual[0], torch.as_tensor(expected))
        assert name in samples.description and read(tmp_path, model)[0].shape == (1, 3, 8, 8)
    torch.testing.assert_close(read(folder(tmp_path), of_torchvision)[0][0], STANDARD(picture))
    with pytest.raises(ExportError, match="Give --mean and --std"):
        read(tmp_path, small_net())


def test_accuracy_follows_imagefolders_order(exported, tmp_path):
    write_classes(tmp_path, ["0", "1", "2", "10", "11"], 3)
    model = small_net()
    model.head.bias.data[3] += 9  # the folder named 11 comes fourth
    (tmp_path / "11/0.png").rename(tmp_path / "2/moved.png")
    x, labels = zip(*torchvision.datasets.ImageFolder(tmp_path, STANDARD), strict=True)
    x, labels = torch.stack(x), torch.tensor(labels)
    torch.manual_seed(0)
    in_file, changed = small_net()(x), model(x)
    report = verify(model, exported[0], folder(tmp_path))
    assert report.accuracy.model_top1 == pytest.approx(2 / 15)
    assert report.accuracy.artifact_top1 == pytest.approx(
        (in_file.argmax(1) == labels).float().mean()
    )
    assert report.accuracy.artifact_top5 == 1 and "0, 1, 10, 11, 2" in str(report)
    cosine = torch.cosine_similarity(in_file, changed).min().item()
    assert report.outputs[0].worst_cosine == pytest.approx(cosine, abs=1e-5)


def test_fewer_folders_than_classes_give_no_accuracy(exported, tmp_path):
    report = verify(small_net(), exported[0], folder(write_classes(tmp_path, ["a", "b"], 1)))
    assert report.passed and report.accuracy is None
    assert "2 class folders and the model 5 classes" in str(report)
