import pytest
import torch

from tests.export.models import small_net
from trainops_export import load_weights


@pytest.mark.slow
def test_lightnings_weight_averaging(tmp_path):
    import lightning
    from lightning.pytorch.callbacks import WeightAveraging

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small_net().train()

        def training_step(self, x):
            return self.net(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=WeightAveraging(),
        logger=False,
        default_root_dir=tmp_path,
        enable_progress_bar=False,
    )
    trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(6, 3, 8, 8), 2))
    (path,) = tmp_path.rglob("*.ckpt")
    stored, model = torch.load(path), small_net()
    averaged, raw = (stored[key]["net.head.bias"] for key in ("state_dict", "current_model_state"))
    assert not torch.equal(averaged, raw)
    for ema, expected in (True, averaged), (False, raw):
        load_weights(model, path, ema=ema)
        assert torch.equal(model.head.bias, expected)
