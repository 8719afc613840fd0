"""A small copy of a module of experts, for `normswap inspect --verify`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from normswap.experts import interface
from normswap.patched.feature import Noise

_TOKENS, _COUNT, _CHOICES, _WIDTH, _INNER = 24, 4, 2, 64, 48


class _Routed(nn.Module):
    def __init__(self, module: nn.Module, choices: Tensor) -> None:
        super().__init__()
        self.experts, self.choices = module, choices

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        # The grouped matmul has no float64.
        is_exact = x.dtype is torch.float64
        interface.set_backend(self.experts, "batched_mm" if is_exact else "grouped_mm")
        return self.experts(x, self.choices, weights)


def shrink(module: nn.Module, noise: Noise) -> tuple[nn.Module, list[Tensor]]:
    """The last expert gets no token. The gate's input is large enough to hit the usual clamps."""
    # A norm after the experts keeps its width.
    has_norm = interface.post_norm_of(module)
    width = interface.projections(module)[0].weight.shape[1] if has_norm else _WIDTH
    x = 4 * noise((_TOKENS, width))
    interface.resize(module, _COUNT, width, _INNER)
    module.to_empty(device=x.device).to(x.dtype).requires_grad_()
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = noise(tensor.shape) * width**-0.5 if tensor.ndim == 3 else noise(tensor.shape)
    choices = noise((_TOKENS, _COUNT - 1)).float().topk(_CHOICES).indices
    return _Routed(module, choices), [x, noise((_TOKENS, _CHOICES)).abs()]
