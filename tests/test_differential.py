"""Small models crossed with ways of using them, patched against stock.

A model is one line in `MODELS`, and a use is one function under `@use`. A use returns tensors.
"""

import concurrent.futures
import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as checkpointing
from torch.utils._python_dispatch import TorchDispatchMode

import normswap
from tests import blocks
from tests.models import build
from tests.support import DEVICE, randn, randomize

WIDTH, BF16 = 32, torch.bfloat16


class Backbone(nn.Module):
    """A transformers model, from embeddings to hidden states."""

    def __init__(self, family):
        super().__init__()
        sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 1}
        self.model = build(family, **sizes, use_cache=False).base_model

    def forward(self, x):
        return self.model(inputs_embeds=x).last_hidden_state


def in_4_bits(model):
    layers = pytest.importorskip("bitsandbytes").nn
    for name, linear in list(model.named_modules()):
        if type(linear) is nn.Linear:
            sizes = (linear.in_features, linear.out_features, linear.bias is not None)
            layer = layers.Linear4bit(*sizes, torch.float32, quant_type="nf4")
            # On some CPUs, inference would repack the weights for a kernel that needs wider rows.
            layer.support_avx512bf16_for_cpu = False
            model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True
    return model.to(DEVICE)


def with_lora(model):
    peft = pytest.importorskip("peft")
    options = {"target_modules": "all-linear", "init_lora_weights": False, "lora_dropout": 0.2}
    return peft.inject_adapter_in_model(peft.LoraConfig(r=4, **options), model)


MODELS = {
    "pre-norm": (lambda: blocks.PreNorm(WIDTH), {}),
    "post-norm": (lambda: nn.Sequential(blocks.PostNorm(WIDTH), blocks.PostNorm(WIDTH)), {}),
    "diffusion": (lambda: blocks.Diffusion(WIDTH), {}),
    "llama": (lambda: Backbone("llama"), {}),
    "qwen3, recompute": (lambda: Backbone("qwen3"), {"recompute": True}),
    "bert": (lambda: Backbone("bert"), {}),
    "LoRA, recompute": (lambda: with_lora(Backbone("llama")), {"recompute": True}),
    "QLoRA": (lambda: with_lora(in_4_bits(blocks.PreNorm(WIDTH))), {}),
}
USES = {}


def use(function):
    USES[function.__name__] = function
    return function


class Run:
    """A model and an input, under autocast or not."""

    def __init__(self, model, x, mixed):
        self.model, self.x, self.mixed = model, x.clone().requires_grad_(), mixed
        self.parameters = [
            p
            for name, p in model.named_parameters()
            if p.requires_grad and "pooler" not in name and "embed" not in name
        ]

    def __call__(self, x=None, call=None):
        with torch.autocast(DEVICE, BF16, enabled=self.mixed):
            return (call or self.model)(self.x * 1 if x is None else x)

    def loss(self, **options):
        return (self(**options).float() * self.x.detach().cos()).sum()

    def gradients(self, loss=None, **options):
        return torch.autograd.grad(
            self.loss() if loss is None else loss, [self.x, *self.parameters], **options
        )

    def leaves(self):
        return [
            m
            for m in self.model.modules()
            if not list(m.children()) and not isinstance(m, nn.Embedding)
        ]


@use
def two_steps(run):
    return [run(), *run.gradients(), *run.gradients()]


@use
def in_bf16(run):
    run.model.to(BF16)
    return [run(run.x.to(BF16)), *run.gradients(run.loss(x=run.x.to(BF16)))]


def checkpointed(run, **options):
    return run.loss(call=lambda x: checkpointing.checkpoint(run.model, x, **options))


@use
def reentrant_checkpoint(run):
    checkpointed(run, use_reentrant=True).backward()
    return [t.grad for t in (run.x, *run.parameters)]


@use
def selective_checkpoints_with_other_calls_in_between(run, also_saved=()):
    policy = [torch.ops.aten.addmm.default, torch.ops.aten.mm.default, *also_saved]
    contexts = functools.partial(checkpointing.create_selective_checkpoint_contexts, policy)
    losses = [checkpointed(run, use_reentrant=False, context_fn=contexts) for _ in range(2)]
    run(run.x[:1, :2] * 1).sum().backward()
    return [gradient for loss in losses for gradient in run.gradients(loss)]


@use
def selective_checkpoints_that_save_casts(run):
    return selective_checkpoints_with_other_calls_in_between(run, [torch.ops.aten._to_copy.default])


@use
def checkpoint_with_hooks_in_one_run_only(run):
    def hooked():
        return nn.modules.module.register_module_forward_hook(lambda *_: None)

    with hooked():
        first = checkpointed(run, use_reentrant=False)
    gradients, second = run.gradients(first), checkpointed(run, use_reentrant=False)
    with hooked():
        return [*gradients, *run.gradients(second)]


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@use
def checkpoint_with_a_mode_in_its_first_run_only(run):
    with Passing():
        loss = checkpointed(run, use_reentrant=False)
    return [*run.gradients(loss), run()]


@use
def offloaded_activations(run):
    with torch.autograd.graph.save_on_cpu():
        loss = run.loss()
    return run.gradients(loss)


@use
def split_backward(run):
    from torch.distributed.pipelining import _backward as split

    try:
        groups = split.stage_backward_input([run.loss()], None, [run.x], iter(run.parameters))[1]
        split.stage_backward_weight(iter(run.parameters), groups)
    except RuntimeError as error:
        # One message is ours, for a gated residual. The other is PyTorch's, for any node written in Python.
        is_known = "use torch 2.13" in str(error) or "_input_metadata" in str(error)
        if torch.__version__ >= "2.13" or not is_known:
            raise
        pytest.skip("this PyTorch cannot split this backward, and raises")
    return [t.grad for t in (run.x, *run.parameters)]


@use
def partial_and_repeated_backwards(run):
    loss, some = run.loss(), run.parameters[1::5]
    parts = [torch.autograd.grad(loss, parameter, retain_graph=True)[0] for parameter in some]
    return [*parts, *run.gradients(loss, retain_graph=True), *run.gradients(loss)]


@use
def double_backward(run):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        (dx,) = torch.autograd.grad(run.loss(), run.x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), [run.x, *run.parameters], materialize_grads=True)


@use
def batched_gradients(run):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        y = run()
    cotangents = torch.stack([run.x.detach().cos(), run.x.detach().sin()]).to(y.dtype)
    return torch.vmap(lambda dy: torch.autograd.grad(y, run.x, dy, retain_graph=True))(cotangents)


@use
def frozen_parts(run):
    for parameter in run.parameters[::2]:
        parameter.requires_grad_(False)
    return torch.autograd.grad(run.loss(x=run.x.detach()), run.parameters[1::2])


@use
def gradients_at_each_modules_output(run):
    seen, edges = [], []

    def watch(module, inputs, output):
        if isinstance(output, torch.Tensor) and output.requires_grad:
            edges.append(torch.autograd.graph.get_gradient_edge(output))
            seen.append(output.detach().clone())

    for module in run.leaves():
        if not isinstance(module, nn.Linear):
            module.register_forward_hook(watch)
    return [*torch.autograd.grad(run.loss(), edges, allow_unused=True), *seen]


@use
def hooks_that_change_values(run):
    for module in run.leaves()[::2]:
        module.register_forward_pre_hook(lambda _, args: (0.9 * args[0], *args[1:]))
    return run.gradients()


@use
def grad_modes(run):
    outputs = []
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            outputs.append(run())
    with torch.inference_mode(), torch.enable_grad():
        outputs.append(run(run.x.detach()))
    return [*outputs, *run.gradients()]


@use
def threads(run):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        return [
            gradient
            for gradients in pool.map(lambda _: run.gradients(), range(3))
            for gradient in gradients
        ]


@use
def a_side_stream(run):
    if DEVICE == "cpu":
        pytest.skip("needs streams")
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**7)
        loss = run.loss()
    main.wait_stream(side)
    return run.gradients(loss)


@use
def copies(run):
    run.gradients()
    twins = [
        Run(clone, run.x.detach(), run.mixed)
        for clone in (copy.deepcopy(run.model), pickle.loads(pickle.dumps(run.model)))
    ]
    gradients = [gradient for twin in twins for gradient in twin.gradients()]
    assert [what_ran(twin.model) for twin in twins] == [what_ran(run.model)] * 2
    return gradients


def what_ran(model):
    found = normswap.report(model)
    # A fused LoRA layer may need no kernel of ours.
    return [
        "triton" if entry.backend and not entry.reason else entry.backend
        for entry in (*found.swapped, *found.fused, *found.sites)
        if entry.computes not in ("recompute", "replay", "unpad")
    ]


@functools.cache
def stock_model(name):
    torch.manual_seed(0)
    model = MODELS[name][0]()
    model = (model if name == "QLoRA" else randomize(model)).to(DEVICE).eval()
    for path, module in model.named_modules():
        module.training = "lora_dropout" in path
    return model


@pytest.mark.sampled(5)
@pytest.mark.parametrize("mixed", [False, True], ids=["fp32", "autocast"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("how", USES)
def test_patched_is_stock(how, name, mixed):
    stock, x = copy.deepcopy(stock_model(name)), randn(2, 6, WIDTH)
    patched = normswap.patch(copy.deepcopy(stock), kernel="triton", strict=True, **MODELS[name][1])
    if how == "threads":
        # They would take their dropout masks in any order.
        stock.eval(), patched.eval()
    torch.manual_seed(1)
    expected = USES[how](Run(stock, x, mixed))
    torch.manual_seed(1)
    actual = USES[how](Run(patched, x, mixed))

    is_half = mixed or how == "in_bf16"
    floor = max(t.norm() for t in expected if t is not None) * 1e-2
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours is None) == (theirs is None), position
        if ours is not None:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), position
            error = (ours.float() - theirs.float()).norm()
            assert error <= (0.04 if is_half else 2e-5) * (theirs.norm() + floor), position
    assert "triton" in what_ran(patched)
    # A selective checkpoint looks for the operators of PEFT's own code.
    if "hook" not in how and "output" not in how and not ("selective" in how and "LoRA" in name):
        found = normswap.report(patched)
        assert set(what_ran(patched)) == {"triton"}, found
        assert found.fused
        # BERT adds one row of positions to every sample, which no kernel takes over.
        assert all("embeddings" in entry.name for entry in found.unfused)
