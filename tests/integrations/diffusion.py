"""Tiny diffusers models of real families: for each, its class, its arguments and its inputs."""

import diffusers
import torch

from tests.support import DEVICE, randomize

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
_TEXT = {"joint_attention_dim": 16, "pooled_projection_dim": 16}

FAMILIES = {
    "flux": (
        "FluxTransformer2DModel",
        {**_HEADS, **_TEXT, "in_channels": 4, "num_single_layers": 1, "axes_dims_rope": (4, 4, 8)},
        {
            "hidden_states": (2, 4, 4),
            "encoder_hidden_states": (2, 3, 16),
            "pooled_projections": (2, 16),
            "timestep": torch.tensor([0.25, 0.5]),
            "img_ids": torch.arange(12.0).view(4, 3),
            "txt_ids": torch.zeros(3, 3),
        },
    ),
    "sd3": (
        "SD3Transformer2DModel",
        {**_HEADS, **_TEXT, "num_layers": 2, "sample_size": 4, "in_channels": 4}
        | {"caption_projection_dim": 32, "pos_embed_max_size": 4, "qk_norm": "rms_norm"},
        {
            "hidden_states": (2, 4, 4, 4),
            "encoder_hidden_states": (2, 3, 16),
            "pooled_projections": (2, 16),
            "timestep": torch.tensor([1, 5]),
        },
    ),
    "wan": (
        "WanTransformer3DModel",
        {**_HEADS, "in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16}
        | {"ffn_dim": 32, "rope_max_seq_len": 8},
        {
            "hidden_states": (2, 4, 1, 4, 4),
            "encoder_hidden_states": (2, 3, 16),
            "timestep": torch.tensor([1, 5]),
        },
    ),
    "dit": (
        "DiTTransformer2DModel",
        {**_HEADS, "sample_size": 4, "num_embeds_ada_norm": 8},
        {
            "hidden_states": (2, 4, 4, 4),
            "timestep": torch.tensor([1, 5]),
            "class_labels": torch.tensor([2, 3]),
        },
    ),
    "unet": (
        "UNet2DConditionModel",
        {"block_out_channels": (16,), "layers_per_block": 1, "norm_num_groups": 2}
        | {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
        | {"mid_block_type": None, "cross_attention_dim": 16, "attention_head_dim": 2},
        {
            "sample": (1, 4, 4, 4),
            "timestep": torch.tensor([5]),
            "encoder_hidden_states": (1, 3, 16),
        },
    ),
    "vae": (
        "AutoencoderKL",
        {"block_out_channels": (8,), "norm_num_groups": 1},
        {"sample": (1, 3, 4, 4)},
    ),
    "wan_vae": (
        "AutoencoderKLWan",
        {"base_dim": 8, "z_dim": 4, "dim_mult": [1], "num_res_blocks": 1}
        | {"temperal_downsample": [], "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4},
        {"sample": (1, 3, 1, 4, 4)},
    ),
}


def save(family, folder, **overrides):
    name, options, _ = FAMILIES[family]
    torch.manual_seed(0)
    randomize(getattr(diffusers, name)(**options | overrides)).save_pretrained(folder)
    return folder


def load(family, folder, dtype=torch.float32):
    """In eval mode, so that DiT drops no labels."""
    model = getattr(diffusers, FAMILIES[family][0]).from_pretrained(folder, torch_dtype=dtype)
    return model.to(DEVICE)


def batch(family, dtype=torch.float32):
    """A shape stands for random values, which every float dtype can hold exactly."""
    generator = torch.Generator().manual_seed(1)
    return {
        name: value.to(DEVICE)
        if isinstance(value, torch.Tensor)
        else torch.randn(value, generator=generator).bfloat16().to(DEVICE, dtype)
        for name, value in FAMILIES[family][2].items()
    }
