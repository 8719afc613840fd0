import itertools

import pytest
import torch
import torch.nn.functional as F

from normswap.unpad import attention
from tests.support import DEVICE


def attend_within_bounds(q, k, v, bounds, _, longest, __, dropout_p, is_causal, scale, **options):
    """What flash attention does with bounds. Rows outside them are left as garbage."""
    result = torch.full_like(q, torch.nan)
    for start, end in itertools.pairwise(bounds.tolist()):
        assert 0 <= end - start <= longest
        mask = torch.ones(end - start, end - start, dtype=torch.bool, device=q.device)
        mask = mask.tril() if is_causal else mask
        if options.get("window_size_left") is not None:
            mask = mask.triu(-options["window_size_left"]).tril(options["window_size_right"])
        heads = [t[None, start:end].transpose(1, 2) for t in (q, k, v)]
        attended = F.scaled_dot_product_attention(
            *heads, mask, dropout_p, scale=scale, enable_gqa=True
        )
        result[start:end] = attended[0].transpose(0, 1)
    return (result,)


@pytest.fixture
def flash_calls(monkeypatch):
    """The shapes of q and k in each call of flash attention, for which a CPU gets a stand-in."""
    calls, kernel = [], attention.flash_attention if DEVICE == "cuda" else attend_within_bounds

    def spy(q, k, *args, **kwargs):
        calls.append((q.shape, k.shape))
        return kernel(q, k, *args, **kwargs)

    monkeypatch.setattr(attention, "flash_attention", spy)
    if DEVICE == "cpu":
        monkeypatch.setattr(attention, "widest_flash_head", lambda _, t: 256 * (t.itemsize == 2))
    return calls
