"""Hub kernels without a network: a local mapping, with Liger's real RMSNorm as on the Hub.

with local_hub():
    model = AutoModelForCausalLM.from_pretrained(folder).cuda().train()
"""

import contextlib
import dataclasses
import os
from unittest import mock

import kernels
from torch import nn
from transformers.integrations import hub_kernels


class LigerRMSNorm(nn.Module):
    can_torch_compile = True

    def forward(self, hidden_states):
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction

        return LigerRMSNormFunction.apply(hidden_states, self.weight, self.variance_epsilon)


@dataclasses.dataclass(frozen=True)
class Repository:
    layer: type

    @property
    def layer_name(self):
        return self.layer.__name__

    def load(self):
        return self.layer


@contextlib.contextmanager
def local_hub(device="cuda", **layers):
    """Inside, transformers maps `RMSNorm` and `layers`, by their Hub names, and nothing else.

    It maps them anew in `train` and `eval`, so those belong inside too.
    """
    layers = {"RMSNorm": LigerRMSNorm, **layers}
    mapping = {name: {device: Repository(layer)} for name, layer in layers.items()}

    def register(_=None):
        kernels.register_kernel_mapping(mapping, inherit_mapping=False)

    with (
        mock.patch.dict(os.environ, USE_HUB_KERNELS="YES"),
        mock.patch.object(hub_kernels, "register_kernel_mapping_transformers", register),
        kernels.use_kernel_mapping(mapping, inherit_mapping=False),
    ):
        yield
