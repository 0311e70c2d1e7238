"""The Muon optimizer (Jordan et al. 2024) for hidden weight matrices, with Adam for the other parameters.

Unlike `seq2seq.optimizers.Optimizers`, it has a learning rate for each part of the network, and its state
has the layout of a perception run's file.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from seq2seq.optimizers import ADAM_UPDATE_RMS, orthogonalize_matrix

_MOMENTUM, _SQUARE_MOMENTUM, _WEIGHT_DECAY, _EPSILON = 0.9, 0.98, 0.05, 1e-8
_MOMENT_NAMES = ("exp_avg", "exp_avg_sq", "step")


class Muon:
    def __init__(self, network: nn.Module, learning_rate: float, factors: Mapping[str, float]) -> None:
        """`factors` multiply `learning_rate` for the children of `network` that they name."""
        self._parameters = {name: value for name, value in network.named_parameters() if value.requires_grad}
        self._learning_rates = {
            name: learning_rate * factors.get(name.partition(".")[0], 1) for name in self._parameters
        }
        self.moments = {
            f"{name}/{key}": torch.zeros(()) if key == "step" else torch.zeros_like(parameter)
            for name, parameter in self._parameters.items()
            for key in _MOMENT_NAMES
        }

    def load_moments(self, tensors: Mapping[str, Tensor]) -> None:
        for name, moment in self.moments.items():
            moment.copy_(tensors[name])

    @torch.no_grad()
    def step(self, learning_rate_factor: float) -> None:
        for name, parameter in self._parameters.items():
            mean, mean_square, step_count = (self.moments[f"{name}/{key}"] for key in _MOMENT_NAMES)
            gradient, learning_rate = parameter.grad, learning_rate_factor * self._learning_rates[name]
            assert gradient is not None
            mean.lerp_(gradient, 1 - _MOMENTUM)
            if _is_hidden_matrix(name, parameter):
                matrix = gradient.lerp(mean, _MOMENTUM).flatten(1)
                update = orthogonalize_matrix(matrix.bfloat16() if matrix.is_cuda else matrix)
                scale, update = ADAM_UPDATE_RMS * max(update.shape) ** 0.5, update.reshape(parameter.shape)
            else:
                mean_square.lerp_(gradient.square(), 1 - _SQUARE_MOMENTUM)
                count = step_count.add_(1).item()
                scale = (1 - _SQUARE_MOMENTUM**count) ** 0.5 / (1 - _MOMENTUM**count)
                update = mean / (mean_square.sqrt() + _EPSILON)
            if parameter.ndim > 1:
                parameter.mul_(1 - learning_rate * _WEIGHT_DECAY)
            parameter.add_(update, alpha=-learning_rate * scale)


def _is_hidden_matrix(name: str, parameter: Tensor) -> bool:
    """False for biases, norms, embeddings, depthwise kernels and the output layers."""
    return (
        name.endswith("weight")
        and parameter.ndim > 1
        and min(parameter.shape[:2]) > 1
        and not name.startswith(("classifier", "camera_prior"))
    )
