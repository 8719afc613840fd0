"""Training a patched model beside the stock one, which gets its weights before each step."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

import normswap
from tests import models
from tests.support import DEVICE

WIDTH = 32
LENGTHS = (19, 5, 12)


def real_tokens(lengths=LENGTHS, side="right", length=None):
    positions = torch.arange(length or max(lengths), device=DEVICE)
    kept = positions < torch.tensor(lengths, device=DEVICE)[:, None]
    return kept.flip(1) if side == "left" else kept


def text(lengths=LENGTHS, side="right", length=None, kept=None):
    """No label reads padding, since each row's first token has none."""
    kept = real_tokens(lengths, side, length) if kept is None else kept
    ids = torch.randint(3, 50, kept.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    labels = ids.where(kept & (kept.cumsum(1) > 1), -100)
    return {"input_ids": ids * kept, "attention_mask": kept.long(), "labels": labels}


def language_model(family="llama", **overrides):
    """In training mode, without dropout, and with grouped heads where the family has them."""
    heads = {"num_attention_heads": 4} if "head_dim" in models.FAMILIES[family][1] else {}
    model = models.build(family, **heads, **overrides).train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def checkpointed(model, reentrant=False):
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": reentrant})
    return model


class Block(GradientCheckpointingLayer):
    """Subclasses misbehave in `extra`."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def extra(self, h, **kwargs):
        return h

    def attend(self, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)

    def forward(self, x, attention_mask=None, **kwargs):
        h = self.extra(F.rms_norm(x, [WIDTH]), **kwargs)
        q, k, v = self.qkv(h).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return x + self.out(self.attend(q, k, v, attention_mask).transpose(1, 2).flatten(2))


class Tower(nn.Module):
    """A block of the given class between two plain ones."""

    def __init__(self, middle=Block):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, WIDTH), nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList([Block(), middle(), Block()])
        self.to(DEVICE)

    def call(self, layer, x, mask, **kwargs):
        return layer(x, mask, **kwargs)

    def forward(self, input_ids, attention_mask, labels=None, mask=None, **kwargs):
        kept = attention_mask.bool()
        if mask is None:
            mask = kept[:, None, None].expand(-1, 1, kept.shape[1], -1).tril()
        x = self.embed(input_ids)
        for layer in self.layers:
            x = self.call(layer, x, mask, **kwargs)
        return self.norm(x)[kept].sin().mean()

    def checkpoint_layers(self, reentrant):
        for layer in self.layers:
            layer.gradient_checkpointing = True
            layer._gradient_checkpointing_func = functools.partial(
                checkpoint, use_reentrant=reentrant
            )
        return self


def loss_of(model, batch):
    output = model(**batch)
    return getattr(output, "loss", output)


def patched(model, **options):
    """Without our kernels, so that what differs from stock is the unpadding."""
    return normswap.patch(copy.deepcopy(model), **{"kernel": "pytorch", "unpad": True, **options})


def backward(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach(), **models.gradients(model)}


def update(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=0.05)


def started(model, batch=None, loss=loss_of, **options):
    """A patched copy, after the step that it needs before it unpads."""
    ours = patched(model, **options)
    backward(ours, loss(ours, batch or text()))
    update(ours)
    return ours


def assert_same_step(ours, stock, batch, loss=loss_of):
    """In fp32. The buffers and the generator end up alike too."""
    stock.load_state_dict(ours.state_dict())
    results = []
    for model in (ours, stock):
        torch.manual_seed(1)
        found = backward(model, loss(model, batch))
        results.append(
            {**found, **dict(model.named_buffers()), "rng": torch.rand(4, device=DEVICE)}
        )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def train_beside(stock, batches, loss=loss_of, prepare=lambda model: None, **options):
    """Each step must give stock's loss and gradients. Returns the patched model."""
    ours = patched(stock, **options)
    prepare(ours)
    prepare(stock)
    for batch in batches:
        assert_same_step(ours, stock, batch, loss)
        update(ours)
    return ours


def rows(model):
    return [entry for entry in normswap.report(model).sites if entry.computes == "unpad"]


def reasons(model):
    """For each block, "" if its latest call in training was unpadded."""
    assert rows(model)
    return [row.reason or ("" if row.backend == "packed" else "not run") for row in rows(model)]


def assert_unpadded(model):
    assert set(reasons(model)) == {""}, reasons(model)


def assert_padded(model, reason):
    assert set(reasons(model)) == {str(reason)}, reasons(model)


def assert_middle_padded(model, reason):
    first, middle, last = reasons(model)
    assert (first, last) == ("", ""), reasons(model)
    assert middle and middle.startswith(str(reason).partition("{")[0]), middle


class CheckpointedWhole(nn.Module):
    """One checkpoint lies around all the blocks, and the loss outside it."""

    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.reentrant = language_model(use_cache=False), reentrant

    def forward(self, input_ids, attention_mask, labels):
        def logits(x):
            return self.inner(inputs_embeds=x, attention_mask=attention_mask).logits

        x = self.inner.model.embed_tokens(input_ids)
        found = checkpoint(logits, x, use_reentrant=self.reentrant)
        return F.cross_entropy(found[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
