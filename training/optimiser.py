"""Muon for hidden matrices and Adam for the rest, in a form that a CUDA graph can record.

torch's own Muon takes no convolutions and orthogonalises each matrix apart, in many more kernels.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

MOMENTUM = 0.95
DECAY = 0.03
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
MIN_MATRIX_SIDE = 24
NOT_MATRICES = ("shared", "relative_attention_bias", "scale_shift_table", "gamma")


class Optimiser:
    def __init__(self, parameters: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self._parameters = list(parameters.values())
        self._dtype = dtype
        device = self._parameters[0].device
        others: list[Tensor] = []
        groups: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for name, parameter in parameters.items():
            is_matrix = min(len(parameter), parameter[0].numel()) >= MIN_MATRIX_SIDE
            is_hidden = is_matrix and not any(word in name for word in NOT_MATRICES)
            (groups[parameter.shape] if is_hidden else others).append(parameter)
        self._groups = [(group, torch.zeros(len(group), *shape, device=device)) for shape, group in groups.items()]
        self.rate = torch.zeros((), device=device)
        on_card = device.type == "cuda"
        self._adam = torch.optim.Adam(others, self.rate, (0.9, 0.98), foreach=on_card, capturable=on_card)

    def forget_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Clips the gradients, and updates every parameter at `rate`."""
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._adam.step()
        for group, momentum in self._groups:
            gradients = torch.stack([parameter.grad for parameter in group])  # type: ignore[misc]
            momentum.lerp_(gradients, 1 - MOMENTUM)
            update = self._orthogonalised(gradients.lerp_(momentum, MOMENTUM).flatten(2))
            # Scaled to the size of a typical Adam update, so that one rate serves both.
            update = 0.2 * max(update.shape[1:]) ** 0.5 * update.float().reshape(momentum.shape)
            torch._foreach_sub_(group, (self.rate * (update + DECAY * torch.stack(group))).contiguous().unbind())

    def _orthogonalised(self, matrices: Tensor) -> Tensor:
        is_tall = matrices.shape[1] > matrices.shape[2]
        x = matrices.mT if is_tall else matrices
        x = (x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-12)).to(self._dtype)
        linear, cubic, quintic = NEWTON_SCHULZ
        for _ in range(5):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
        return x.mT if is_tall else x
