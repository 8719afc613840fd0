"""A later PyTorch may drop a private or deprecated name. normswap must then still be right."""

from tests.support import python

PROGRAM = """
import copy, torch
from torch import nn
from torch.autograd import forward_ad

# As if PyTorch had renamed them. Its own code is left working.
call = nn.Module._call_impl
nn.Module.__call__ = lambda self, *args, **kwargs: call(self, *args, **kwargs)
del nn.Module._call_impl, nn.Module._compiled_call_impl, torch.get_autocast_gpu_dtype
level = vars(forward_ad).pop("_current_level")
import normswap
from normswap import torch_internals
from tests.blocks import PreNorm
from tests.support import DEVICE

stock, x = PreNorm(8).to(DEVICE), torch.randn(2, 8, device=DEVICE)
model = normswap.patch(copy.deepcopy(stock), kernel="triton")
for _ in range(2):
    torch.testing.assert_close(model(x), stock(x))
    print(*{entry.backend for entry in normswap.report(model).swapped})
    forward_ad._current_level = level
print(*sorted(torch_internals.MISSING))
"""


def test_without_these_names_a_patched_model_still_matches_stock():
    unknown_level, known_level, missing = python("-c", PROGRAM).stdout.splitlines()
    assert (unknown_level, known_level) == ("pytorch", "triton")
    assert missing.split() == [
        "autograd.forward_ad._current_level",
        "nn.Module._call_impl",
        "nn.Module._compiled_call_impl",
    ]
