"""Small modules of experts, and the accuracy rule for them."""

import copy
import functools
import types

import peft
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers.integrations.moe import use_experts_implementation

import normswap
from tests.support import DEVICE, InFloat64, assert_accurate, randn

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def clamped(module, x):
    gate, up = x[..., ::2].clamp(max=module.limit), x[..., 1::2].clamp(-module.limit, module.limit)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


def unknown(module, x):
    gate, up = x.chunk(2, -1)
    return 5 * (gate / 5).tanh() * gate.sigmoid() * up


@functools.cache
def experts_class(gate=None, **flags):
    class Experts(nn.Module):
        def __init__(self, config, count, width, inner):
            super().__init__()
            self.num_experts, self.act_fn, self.limit = count, nn.SiLU(), 2.0
            up = "gate_up_proj" if flags.get("has_gate", True) else "up_proj"
            wide = inner * (1 + flags.get("has_gate", True))
            for name, shape in ((up, (width, wide)), ("down_proj", (inner, width))):
                stored = shape if flags.get("is_transposed") else shape[::-1]
                setattr(self, name, nn.Parameter(randn(count, *stored) * shape[0] ** -0.5))
                if flags.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(randn(count, shape[1])))
            if flags.get("has_post_expert_norm"):
                self.gains = nn.Parameter(randn(count, width))

        def _apply_post_expert_norm(self, rows, experts):
            return rows.tanh() * self.gains[experts]

        def forward(self, hidden_states, top_k_index, top_k_weights):
            raise NotImplementedError

    if gate:
        Experts._apply_gate = gate
    return use_experts_implementation(**flags)(Experts)


class Mixture(nn.Module):
    """It has a norm, as `patch` warns about a model without one."""

    def __init__(self, gate=None, count=4, width=32, inner=24, **flags):
        super().__init__()
        config = types.SimpleNamespace(_experts_implementation="grouped_mm")
        self.experts = experts_class(gate, **flags)(config, count, width, inner)
        self.norm, self.sizes = nn.LayerNorm(8, elementwise_affine=False), (count, width)

    def forward(self, x, choices, weights):
        return self.experts(x, choices, weights)


GPT_OSS = {"gate": clamped, "is_transposed": True, "has_bias": True}


def selective(policy, **options):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy, **options)
    return {"use_reentrant": False, "context_fn": contexts}


CHECKPOINTS = {
    "plain": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "selective": selective(lambda context, operator, *args, **kwargs: "mm" in str(operator)),
}


def inputs(model, tokens=13, top=2, dtype=FP32, weights_dtype=None):
    count, width = model.sizes
    choices = randn(tokens, count).topk(top).indices
    weights = randn(tokens, top).abs().to(weights_dtype or dtype)
    return [2 * randn(tokens, width, dtype=dtype), choices, weights]


def patched(model, **options):
    return normswap.patch(copy.deepcopy(model), **{"kernel": "triton", **options})


def in_float64(model):
    """The grouped matmul has no float64, so this runs transformers' batched back end."""
    model = copy.deepcopy(model).double()
    for module in model.modules():
        if hasattr(type(module), "_apply_gate"):
            module.config._experts_implementation = "batched_mm"
    return model


def results(model, given, call=lambda model, *given: model(*given)):
    """The output, and the gradient of each input and parameter that has one."""
    given = [t.detach().requires_grad_() if t.is_floating_point() else t for t in given]
    leaves = {f"input {i}": t for i, t in enumerate(given)} | dict(model.named_parameters())
    leaves = {name: t for name, t in leaves.items() if t.requires_grad}
    y = call(model, *given)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(BF16).to(y)
    gradients = torch.autograd.grad(y, [*leaves.values()], dy, materialize_grads=True)
    return {"output": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def check(ours, stock, given, call=lambda model, *given: model(*given)):
    def exactly(model, *given):
        with InFloat64():
            return call(model, *given)

    doubles = [t.double() if t.is_floating_point() else t for t in given]
    found, eager = results(ours, given, call), results(stock, given, call)
    exact = results(in_float64(stock), doubles, exactly)
    assert found.keys() == eager.keys()
    for name, tensor in found.items():
        assert_accurate(tensor, eager[name], exact[name], name)
    return found


def outcomes(model, computes="experts"):
    """Each distinct reason, or the backend where there is none."""
    entries = [entry for entry in normswap.report(model).sites if entry.computes == computes]
    return {entry.reason or entry.backend for entry in entries}


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def with_lora(model, targets=BOTH, **options):
    options = {
        "r": 8,
        "lora_alpha": 12,
        "init_lora_weights": False,
        "target_modules": [],
        **options,
    }
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(target_parameters=targets, **options))


def language_model(model_type, dtype=FP32, **options):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= dict.fromkeys(["intermediate_size", "moe_intermediate_size"], 24)
    sizes |= {"shared_expert_intermediate_size": 24, "num_local_experts": 4, "num_experts": 4}
    sizes |= {"num_experts_per_tok": 2, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(model_type, use_cache=False, **sizes | options)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation="grouped_mm"
    )
    return model.to(DEVICE, dtype).train()
