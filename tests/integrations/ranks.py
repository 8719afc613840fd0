"""Runs on two CPU ranks under torchrun. Each scenario must give the unpatched model's gradients."""

import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as tp

import normswap
from tests.models import backends, batch, build
from tests.support import randomize


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def fresh():
    torch.manual_seed(0)
    model = build("qwen3")
    torch.manual_seed(1 + dist.get_rank())
    return model, batch("qwen3", length=3)


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def fsdp2(model):
    for module in (*model.model.layers, model.model.norm, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def fsdp2_with_checkpointing(model):
    model.train().gradient_checkpointing_enable()
    return fsdp2(model)


def fsdp(model, **options):
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
    )


def fsdp_with_original_parameters(model):
    return fsdp(model, use_orig_params=True)


def tensor_parallel(model):
    columns = (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    )
    plan = {name: tp.ColwiseParallel() for name in columns}
    plan |= {name: tp.RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        tp.parallelize_module(layer, init_device_mesh("cpu", (2,)), plan)
    return model


def compare(wrap, step, gated=2):
    """With `recompute`, a linear layer's backward needs a norm's weight, which may be sharded."""
    model, inputs = fresh()
    expected = step(wrap(model), inputs)
    for when, recompute in (("before", False), ("before", True), ("after", True)):
        model, inputs = fresh()
        options = {"kernel": "triton", "strict": True, "recompute": recompute}
        wrapped = wrap(normswap.patch(model, **options) if when == "before" else model)
        if when == "after":
            normswap.patch(wrapped, **options)
        scenario = f"{wrap.__name__}, patched {when}, recompute={recompute}"
        torch.testing.assert_close(
            step(wrapped, inputs), expected, rtol=1e-4, atol=1e-5, msg=f"{scenario}: {{}}".format
        )
        report = normswap.report(wrapped)
        sites = [entry.computes for entry in report.sites if entry.backend == "triton"]
        assert backends(wrapped) == {"triton"}, f"{scenario}: {report}"
        assert sites.count("rotary embedding") == 2, f"{scenario}: {report}"
        assert sites.count("gated activation") == gated, f"{scenario}: {report}"
        assert len(normswap.report(normswap.unpatch(wrapped)).skipped) == 9


def plain_step(model, inputs):
    calls, mlp = [], next(m for name, m in model.named_modules() if name.endswith("mlp"))
    with mlp.register_forward_pre_hook(lambda *_: calls.append(None)):
        loss = model(**inputs).loss
        loss.backward()
    return [loss, len(calls), *[full(p.grad) for p in model.parameters() if p.grad is not None]]


def sequence_parallel():
    """The weight's gradient is a partial sum, and a split row goes to PyTorch."""
    mesh = init_device_mesh("cpu", (2,))
    model, _ = fresh()
    torch.manual_seed(0)
    x, dy = torch.randn(2, 2, 7, 64)
    for stock in (model.model.norm, randomize(nn.LayerNorm(64)), normswap.FusedRMSNorm(64)):
        expected = torch.autograd.grad(stock(x.requires_grad_()), (x, stock.weight), dy)
        for placement, backend in (
            (Shard(1), "triton"),
            (Replicate(), "triton"),
            (Shard(2), "pytorch"),
        ):
            norm = tp.parallelize_module(copy.deepcopy(stock), mesh, tp.SequenceParallel())
            norm.kernel = "triton"
            split = distribute_tensor(x.detach(), mesh, [placement]).requires_grad_()
            y = normswap.patch(norm, kernel="triton").forward(split)
            y.full_tensor().backward(dy)
            torch.testing.assert_close((full(split.grad), full(norm.weight.grad)), expected)
            assert backends(norm) == {backend}


def sharded_checkpoint(folder):
    """Two steps, with a sharded checkpoint between them, whichever side is patched."""

    def start(patched):
        model, inputs = fresh()
        fsdp2(normswap.patch(model, kernel="triton") if patched else model)
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), inputs

    results = []
    for first, second in ((False, False), (True, False), (False, True)):
        model, optimizer, inputs = start(first)
        plain_step(model, inputs)
        optimizer.step()
        path = folder / f"{first}{second}"
        dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=path)

        model, optimizer, inputs = start(second)
        state = dict(enumerate(get_state_dict(model, optimizer)))
        dcp.load(state, checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
        plain_step(model, inputs)
        optimizer.step()
        results.append([full(p) for p in model.parameters()])
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=1e-4, atol=1e-5)


def zero3():
    import deepspeed
    from deepspeed.utils import safe_get_full_grad

    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
    }

    def wrap(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(engine, inputs):
        assert engine.module.model.norm.weight.numel() == 0
        engine.backward(loss := engine(**inputs).loss)
        return [loss, *[safe_get_full_grad(p) for p in engine.module.parameters()]]

    # DeepSpeed hooks every module, and a hooked activation must be called.
    compare(wrap, step, gated=0)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if sys.argv[1] == "zero3":
        zero3()
    else:
        for wrap in (ddp, fsdp2, fsdp2_with_checkpointing, fsdp, fsdp_with_original_parameters):
            compare(wrap, plain_step)
        # Its hook on `up_proj` could change the activation's input.
        compare(tensor_parallel, plain_step, gated=0)
        sequence_parallel()
        sharded_checkpoint(Path(sys.argv[1]))
    dist.barrier()
    print("all scenarios agree", flush=True)
    os._exit(0)
