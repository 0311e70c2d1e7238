"""AdamW, optionally with Muon for the hidden matrices, and the learning rate schedules."""

import torch
from torch import Tensor, nn

from seq2seq.settings import TrainingSettings

OptimizerState = dict[str, dict[str, Tensor]]
"""Maps each parameter's name to its state tensors."""

_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS, _NEWTON_SCHULZ_COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
ADAM_UPDATE_RMS = 0.2
"""An orthogonalized update is scaled to this root mean square, so that Adam's learning rate applies."""
_WARMUP_FRACTION = 0.03


def compute_learning_rate(
    settings: TrainingSettings, epoch: int, batch_index: int, batch_count: int
) -> float:
    """Return the learning rate of batch `batch_index` of the `batch_count` in `epoch`."""
    if settings.schedule == "step":
        return settings.rate * 0.1 ** (epoch // settings.decay_epochs)
    step, total_steps = epoch * batch_count + batch_index, settings.epochs * batch_count
    return settings.rate * min((step + 1) / (_WARMUP_FRACTION * total_steps), 1 - step / total_steps)


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, but with its products in `dtype`.

    That class always uses bfloat16. Emulated bfloat16 takes longer than the rest of an update, and its
    rounding makes the trained weights depend on the process count.
    """

    def __init__(
        self, matrices: list[nn.Parameter], learning_rate: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(matrices, {"lr": learning_rate, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in (parameter for parameter in group["params"] if parameter.grad is not None):
            if not (state := self.state[matrix]):
                state["momentum"] = torch.zeros_like(matrix)
            update = matrix.grad.lerp(state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
            step_size = group["lr"] * ADAM_UPDATE_RMS * max(matrix.shape) ** 0.5
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.sub_(orthogonalize_matrix(update.to(self._dtype)), alpha=step_size)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` close to 1 by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear_coefficient, cubic_coefficient, quintic_coefficient = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(
            gram.addmm(gram, gram, beta=cubic_coefficient, alpha=quintic_coefficient),
            matrix,
            beta=linear_coefficient,
        )
    return matrix


class Optimizers:
    def __init__(self, model: nn.Module, settings: TrainingSettings) -> None:
        self._parameters = dict(model.named_parameters())
        matrices = _list_hidden_matrices(model) if settings.optimizer == "muon" else []
        adam_parameters = [
            parameter for parameter in self._parameters.values() if parameter not in set(matrices)
        ]
        self._optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(adam_parameters, settings.rate, weight_decay=settings.weight_decay, fused=True)
        ]
        if matrices:
            dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
            self._optimizers.append(Muon(matrices, settings.rate, settings.weight_decay, dtype))

    def step(self, learning_rate: float) -> None:
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()

    def get_state(self) -> OptimizerState:
        states = {key: state for optimizer in self._optimizers for key, state in optimizer.state.items()}
        return {
            name: states[parameter] for name, parameter in self._parameters.items() if parameter in states
        }

    def load_state(self, state: OptimizerState) -> None:
        states = {self._parameters[name]: tensors for name, tensors in state.items()}
        for optimizer in self._optimizers:
            parameters = enumerate(optimizer.param_groups[0]["params"])
            states_by_index = {
                index: states[parameter] for index, parameter in parameters if parameter in states
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states_by_index})


def _list_hidden_matrices(model: nn.Module) -> list[nn.Parameter]:
    """Exclude single-row matrices, and embeddings, whose rows are updated at very different frequencies."""
    return [
        parameter
        for module in model.modules()
        if isinstance(module, nn.Linear | nn.LSTM)
        for parameter in module.parameters()
        if parameter.dim() == 2 and min(parameter.shape) > 1
    ]
