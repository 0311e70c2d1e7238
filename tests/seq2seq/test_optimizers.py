import pytest
import torch
from torch import nn

from seq2seq.optimizers import Muon, Optimizers
from seq2seq.settings import TrainingSettings


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
def test_muon_matches_torch_muon(shape, dtype):
    torch.manual_seed(0)
    initial_matrix = torch.randn(shape)
    actual, expected = nn.Parameter(initial_matrix.clone()), nn.Parameter(initial_matrix.clone())
    optimizers = (
        Muon([actual], 0.1, 0.3, dtype),
        torch.optim.Muon([expected], 0.1, weight_decay=0.3, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(5, *shape):
        actual.grad, expected.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < 0.03 * (expected - initial_matrix).norm()


def test_muon_updates_only_the_hidden_matrices():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3), nn.Linear(3, 1))
    optimizers = Optimizers(model, TrainingSettings(optimizer="muon"))
    model(torch.arange(5)).sum().backward()
    optimizers.step(0.1)
    assert ["momentum" in state for state in optimizers.get_state().values()] == [
        False,
        True,
        False,
        False,
        False,
    ]
