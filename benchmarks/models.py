"""The benchmark models, built from their configs, and each peer's way of patching them."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import normswap
from benchmarks.cases import liger_norm
from normswap.cli import timing
from normswap.swap.survey import survey

PRECISIONS = ("bf16-true", "bf16-mixed")


class Model(NamedTuple):
    model_type: str
    batch: tuple[int, ...]
    options: dict[str, Any]

    def config(self, **overrides: Any) -> Any:
        return transformers.AutoConfig.for_model(self.model_type, **{**self.options, **overrides})

    def build(self, dtype: torch.dtype, auto: Any = None, **overrides: Any) -> nn.Module:
        """The backbone, unless `auto` is a class with a head."""
        backbone = "AutoModelForTextEncoding" if self.model_type == "t5" else "AutoModel"
        with torch.device("cuda"):
            model = (auto or getattr(transformers, backbone)).from_config(self.config(**overrides))
        return model.to(dtype).train()

    def inputs(self, dtype: torch.dtype) -> dict[str, Any]:
        if len(self.batch) == 4:
            return {"pixel_values": torch.randn(self.batch, dtype=dtype, device="cuda")}
        return {"input_ids": torch.randint(3, 30000, self.batch, device="cuda")}


def _decoder(*sizes: int, **options: Any) -> dict[str, Any]:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
    names += " num_key_value_heads head_dim vocab_size"
    fixed = {"use_cache": False, "tie_word_embeddings": True}
    return {**dict(zip(names.split(), sizes, strict=True)), **fixed, **options}


_T5 = {"d_model": 768, "d_ff": 3072, "num_hidden_layers": 12, "num_heads": 12}
_GEMMA = _decoder(1152, 6912, 26, 4, 1, 256, 262144, sliding_window=512)
MODELS = {
    "Qwen3-0.6B": Model("qwen3", (4, 2048), _decoder(1024, 3072, 28, 16, 8, 128, 151936)),
    "Gemma3-1B": Model("gemma3_text", (4, 2048), _GEMMA),
    "Llama-1B": Model("llama", (4, 2048), _decoder(2048, 8192, 16, 32, 8, 64, 128256)),
    "T5-base encoder": Model("t5", (32, 512), _T5),
    "BERT-base": Model("bert", (64, 512), {}),
    "ViT-B": Model("vit", (128, 3, 224, 224), {}),
    "ConvNeXt-T": Model("convnext", (128, 3, 224, 224), {}),
    "SmolLM2-135M small": Model("llama", (4, 256), _decoder(576, 1536, 30, 9, 3, 64, 49152)),
    "BERT-base small": Model("bert", (16, 128), {}),
}


def _aten_rms(norm: Any, spec: Any, x: Tensor) -> Tensor:
    weight = norm.weight + spec.weight_offset if spec.weight_offset else norm.weight
    # ATen's fused kernel needs the weight in the input's dtype.
    return F.rms_norm(x, x.shape[-1:], weight.to(x.dtype), spec.eps)


def _liger(norm: Any, spec: Any, x: Tensor) -> Tensor:
    options = {"offset": spec.weight_offset, "eps": spec.eps}
    parameters = (norm.weight, norm.bias) if spec.centered else (norm.weight,)
    if spec.axes == (1,):
        return liger_norm(x.movedim(1, -1), *parameters, **options).movedim(-1, 1)
    return liger_norm(x, *parameters, **options)


def variant(model: nn.Module, name: str) -> nn.Module | None:
    """`model` as that peer would run it, on the same weights; `None` if it changes nothing."""
    model = timing.twin(model)
    if name.startswith("ours"):
        normswap.patch(model, fuse="fuse=False" not in name, strict=True)
    if "blocks compiled" in name:
        return timing.compile_blocks(model)
    if name == "ceiling":
        return timing.without_norms(model)
    for norm, finding in survey(model).items():
        spec = finding.form.solution.spec
        if name == "norms compiled":
            norm.compile(dynamic=False)
        elif name == "F.rms_norm" and spec.centered:
            return None
        elif name in ("F.rms_norm", "Liger"):
            norm.forward = functools.partial(_liger if name == "Liger" else _aten_rms, norm, spec)
    return model
