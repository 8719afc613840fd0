"""bitsandbytes' 4-bit layers, for `normswap bench --4bit`."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from normswap.cli import models
from normswap.cli.errors import require


def to_4bit(model: Any, dtype: torch.dtype, device: str) -> nn.Module:
    """As `from_pretrained` would for QLoRA. The weights are drawn anew, and one at a time."""
    layers = require("bitsandbytes.nn", "--4bit")
    import transformers
    from transformers.integrations import replace_with_bnb_linear
    from transformers.quantizers import HfQuantizer

    def draw(module: nn.Module, weight: nn.Parameter) -> nn.Parameter:
        if not isinstance(weight, layers.Params4bit):
            return nn.Parameter(models.noise(weight.shape, weight.dtype, device))
        values = models.noise((module.out_features, module.in_features), dtype, device)
        return layers.Params4bit(values, quant_type="nf4", module=module).to(device)

    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    kept = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    replace_with_bnb_linear(model, kept, settings)
    models.replace_weights(model, draw)
    model.is_loaded_in_4bit = True
    return model.to(device)
