"""The benchmark models, built from their configs, and each peer's way of patching them."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import normswap
from benchmarks import baseline
from normswap.cli import liger, timing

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
    "8B": Model("qwen3", (2, 4096), _decoder(4096, 12288, 9, 32, 8, 128, 151936)),
    "T5-base encoder": Model("t5", (32, 512), _T5),
    "BERT-base": Model("bert", (64, 512), {}),
    "ViT-B": Model("vit", (128, 3, 224, 224), {}),
    "ConvNeXt-T": Model("convnext", (128, 3, 224, 224), {}),
    "SmolLM2-135M small": Model("llama", (4, 256), _decoder(576, 1536, 30, 9, 3, 64, 49152)),
}


_UNET = {"sample_size": 64, "cross_attention_dim": 768}
_VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
_WAN = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 10}
DIFFUSION = {
    "SD VAE": ("AutoencoderKL", _VAE),
    "SD 1.5 UNet": ("UNet2DConditionModel", _UNET),
    "Wan 1.3B, 10 blocks": ("WanTransformer3DModel", _WAN),
    "Flux, 3 + 6 blocks": ("FluxTransformer2DModel", {"num_layers": 3, "num_single_layers": 6}),
}


class Row(NamedTuple):
    """`precision` is one of `PRECISIONS`, or "LoRA": bf16 weights, autocast and checkpointing."""

    name: str
    batch: tuple[int, ...]
    precision: str = "bf16-true"
    peers: tuple[str, ...] = ()
    checkpointing: bool = False

    @property
    def label(self) -> str:
        notes = [self.precision] * (self.precision != "bf16-true") + [
            "checkpointed"
        ] * self.checkpointing
        return ", ".join([self.name, "×".join(map(str, self.batch)), *notes])

    @property
    def half(self) -> torch.dtype:
        return torch.float16 if "fp16" in self.precision else torch.bfloat16

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.precision == "bf16-mixed" else self.half

    def attention(self) -> contextlib.AbstractContextManager[Any]:
        """With cuDNN's attention, stock Flux crashes now and then."""
        others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        return sdpa_kernel(others) if self.name in DIFFUSION else contextlib.nullcontext()

    def build(self, is_shallow: bool = False) -> nn.Module:
        if self.name in DIFFUSION:
            import diffusers

            name, options = DIFFUSION[self.name]
            fewer = {
                key: 2
                for key in options
                if is_shallow and key.startswith("num_") and "layers" in key
            }
            with torch.device("cuda"):
                return getattr(diffusers, name)(**options | fewer).to(self.dtype).train()
        fewer = (
            {"num_hidden_layers": 2, "depths": [1] * 4, "vocab_size": 30000} if is_shallow else {}
        )
        model = MODELS[self.name].build(self.dtype, **fewer)
        if self.checkpointing or self.precision == "LoRA":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if self.precision == "LoRA":
            import peft

            lora = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
            model = peft.get_peft_model(model, lora).get_base_model().train()
        return model

    def inputs(self, is_shallow: bool = False) -> dict[str, Any]:
        if self.name not in DIFFUSION:
            return MODELS[self.name]._replace(batch=self.batch).inputs(self.dtype)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=self.dtype, device="cuda")

        x, count = random(*self.batch), self.batch[0]
        time = torch.full((count,), 0.5, dtype=self.dtype, device="cuda")
        if "VAE" in self.name:
            return {"sample": x}
        if "UNet" in self.name:
            return {"sample": x, "timestep": time, "encoder_hidden_states": random(count, 77, 768)}
        inputs = {
            "hidden_states": x,
            "timestep": time,
            "encoder_hidden_states": random(count, 512, 4096),
        }
        ids = {"img_ids": random(self.batch[1], 3), "txt_ids": random(512, 3)}
        return (
            inputs
            if "Wan" in self.name
            else {**inputs, **ids, "pooled_projections": random(count, 768)}
        )


_COMPILED = ("compiled", "both")
_PEERS = ("Liger", *_COMPILED)
ROWS = [
    Row("Qwen3-0.6B", (4, 2048), peers=_PEERS),
    Row("Qwen3-0.6B", (4, 2048), "bf16-mixed", _PEERS),
    Row("Qwen3-0.6B", (2, 512), peers=_PEERS),
    Row("Llama-1B", (4, 2048), peers=(*_PEERS, "recompute")),
    Row("Gemma3-1B", (4, 2048), peers=_PEERS),
    Row("8B", (2, 4096), peers=(*_PEERS, "recompute")),
    Row("8B", (2, 4096), "LoRA", _PEERS),
    Row("Wan 1.3B, 10 blocks", (1, 16, 5, 60, 104), peers=_COMPILED),
    Row("Flux, 3 + 6 blocks", (1, 4096, 64), peers=_COMPILED),
    *[Row("SD VAE", (count, 3, 256, 256)) for count in (8, 1)],
    *[Row("SD 1.5 UNet", (count, 4, 64, 64)) for count in (16, 1)],
    *[Row(n, MODELS[n].batch, "bf16-mixed") for n in ("BERT-base", "ViT-B", "T5-base encoder")],
    Row("BERT-base", (64, 512), "bf16-mixed", checkpointing=True),
    Row("BERT-base", (16, 128), "bf16-mixed"),
    Row("BERT-base", (16, 128), "bf16-mixed", checkpointing=True),
    Row("ViT-B", (8, 3, 224, 224), "bf16-mixed"),
    Row("ViT-B", MODELS["ViT-B"].batch, peers=_COMPILED),
]


def variant(model: nn.Module, name: str) -> tuple[nn.Module, Any]:
    """`model` as that peer would run it, on the same weights, and the context to run it in."""
    model = timing.twin(model)
    if name == "Liger":
        return model, liger.Patch(model, fused_linear_cross_entropy=False).active
    if name == "before":
        baseline.package().patch(model)
    if name in ("ours", "both", "recompute"):
        normswap.patch(model, recompute=name == "recompute")
    if name in ("compiled", "both"):
        timing.compile_blocks(model)
    return model, contextlib.nullcontext
