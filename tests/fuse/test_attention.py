"""Under autocast, a rotation writes the low-precision cast only if SDPA alone reads it."""

import contextlib
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import normswap
from normswap.fuse.fusions import rotary
from tests.models import FAMILIES, batch, build, gradients, step
from tests.support import DEVICE, check_module, randn
from tests.unpad.support import assert_unpadded, text, update

pytestmark = pytest.mark.filterwarnings("ignore:.*no norm was swapped")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BOTH, QUERY, NEITHER = {(BF16, BF16)}, {(BF16, FP32)}, {(FP32, FP32)}
GROUPED = {"num_attention_heads": 4, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    """On a GPU, the backward of fused attention and of convolutions may add with atomics."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with sdpa_kernel(SDPBackend.MATH) if DEVICE == "cuda" else contextlib.nullcontext():
        yield


@pytest.fixture
def compare(monkeypatch):
    """Checks `run` against a rotation that is never deferred. Returns the dtypes of q and k."""

    def compare(run):
        written, finish = [], rotary._RotarySite.finish

        def noting(site, call):
            written.append((y := finish(site, call)).dtype)
            return y

        with monkeypatch.context() as patch:
            patch.setattr(rotary._RotarySite, "_may_cross", lambda *_: False)
            torch.manual_seed(1)
            expected = run()
        with monkeypatch.context() as patch:
            patch.setattr(rotary._RotarySite, "finish", noting)
            torch.manual_seed(1)
            found = run()
        # On a GPU, the two kernels may sum a norm's weight gradient over the rows in other orders.
        is_summed = DEVICE == "cuda" and isinstance(found, dict)
        for name in [name for name in found if "_norm.weight" in name] if is_summed else ():
            error = (found[name] - expected[name]).norm()
            assert error <= 8 * torch.finfo(FP32).eps * expected[name].norm()
            found[name] = expected[name]
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        # A cache makes the keys come first.
        pairs = zip(written[::2], written[1::2], strict=True)
        return {tuple(sorted(pair, key=lambda dtype: dtype.itemsize)) for pair in pairs} or NEITHER

    return compare


def patched(family, unpad=False, **overrides):
    return normswap.patch(build(family, **overrides), kernel="triton", replay=False, unpad=unpad)


def stepper(model, family="qwen3", **inputs):
    inputs = batch(family) | inputs
    return lambda: step(model, inputs, autocast=True)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_its_bits(family, compare):
    model = patched(family)
    inputs = {"use_cache": False} if FAMILIES[family][0] == "CausalLM" else {}
    written = compare(stepper(model, family, **inputs))
    # OLMo 2 and Cohere rotate back into their input's dtype. Gemma 2 may have no SDPA.
    casts = family in ("llama", "mistral", "qwen3", "gemma2", "gemma3_text")
    casts &= model.config._attn_implementation == "sdpa"
    assert written == (BOTH if casts else NEITHER)


def padding():
    return (torch.arange(8) < torch.tensor([[8], [3]])).long().to(DEVICE)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_keys_stay_fp32_in_a_cache_and_where_they_are_repeated(family, compare):
    model = patched(family, **GROUPED)
    assert compare(stepper(model, use_cache=False)) == BOTH
    assert compare(stepper(model, use_cache=False, attention_mask=padding())) == QUERY
    assert compare(stepper(model, use_cache=True)) == QUERY


def test_generation_fills_the_same_cache(compare):
    model, ids = patched("llama", **GROUPED), batch("llama")["input_ids"]

    def run():
        with torch.autocast(DEVICE, BF16):
            out = model.generate(
                ids,
                attention_mask=padding().flip(1),
                max_new_tokens=2,
                return_dict_in_generate=True,
            )
        return out.sequences, out.past_key_values.layers[0].keys

    assert compare(run) >= QUERY
    assert run()[1].dtype is FP32


def test_groups_that_are_an_attribute_of_the_class(compare, monkeypatch):
    model = patched("llama", **GROUPED)
    attention = model.model.layers[0].self_attn
    groups = vars(attention).pop("num_key_value_groups")
    monkeypatch.setattr(type(attention), "num_key_value_groups", groups, raising=False)
    assert compare(stepper(model, use_cache=False, attention_mask=padding())) == QUERY


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, compare):
    model = patched("qwen3", attention_dropout=0.25, **GROUPED).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert compare(stepper(model, use_cache=False)) == BOTH


def test_unpadding(compare):
    model = patched("llama", unpad=True, **GROUPED).train()
    run = stepper(model, **text(), use_cache=False)
    run()
    update(model)
    run()
    assert compare(run) == QUERY
    assert_unpadded(model)


def test_eager_attention_and_its_weights(compare):
    model = patched("qwen3", **GROUPED)
    run = stepper(model, use_cache=False)
    assert compare(run) == BOTH
    model.set_attn_implementation("eager")
    assert compare(stepper(model, use_cache=False, output_attentions=True)) == NEITHER


@pytest.mark.parametrize("replaced", ["entry", "helper", "operator"])
def test_a_function_that_is_replaced_after_the_first_step_gets_fp32(replaced, compare, monkeypatch):
    run, seen = stepper(patched("llama", **GROUPED), use_cache=False), []
    assert compare(run) == BOTH

    def spy(function):
        def call(*args, **kwargs):
            seen.append((args[1].dtype, args[1].device.type))
            return function(*args, **kwargs)

        return call

    if replaced == "entry":
        entries = type(ALL_ATTENTION_FUNCTIONS)._global_mapping
        monkeypatch.setitem(entries, "sdpa", spy(entries["sdpa"]))
    elif replaced == "helper":
        monkeypatch.setattr(sdpa_attention, "use_gqa_in_sdpa", spy(sdpa_attention.use_gqa_in_sdpa))
    else:
        monkeypatch.setattr(F, "scaled_dot_product_attention", spy(F.scaled_dot_product_attention))
    assert compare(run) == NEITHER
    assert seen == [(FP32, DEVICE)] * 2


def test_a_helper_that_cannot_be_hashed(compare, monkeypatch):
    @dataclasses.dataclass
    class Wrapper:
        function: object

        def __call__(self, *args):
            return self.function(*args)

    monkeypatch.setattr(sdpa_attention, "repeat_kv", Wrapper(sdpa_attention.repeat_kv))
    assert compare(stepper(patched("llama", **GROUPED), use_cache=False)) == NEITHER


def test_a_cache_of_the_users_may_write_to_the_tables(compare):
    model, tables = patched("llama", **GROUPED), []
    model.model.rotary_emb.register_forward_hook(lambda *given: tables.extend(given[-1]))

    class Cache(transformers.DynamicCache):
        def update(self, *args, **kwargs):
            tables.pop().zero_()
            return super().update(*args, **kwargs)

    ids = batch("llama")["input_ids"]

    @torch.no_grad()
    @torch.autocast(DEVICE, BF16)
    def run():
        return model(ids, past_key_values=Cache()).logits

    assert compare(run) == NEITHER


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 3 * 32)

    def heads(self, x):
        return self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)

    def forward(self, x, cos, sin, mask=None):
        q, k, v = self.heads(x)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return F.scaled_dot_product_attention(q, k, v, mask)


class ReadsDtypeFirst(Attention):
    def forward(self, x, cos, sin):
        q, k, v = self.heads(x)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        dtype = k.dtype
        y = F.scaled_dot_product_attention(q, k, v)
        return y.to(dtype)


class ReadsLater(Attention):
    def forward(self, x, cos, sin):
        q, k, v = self.heads(x)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        y = F.scaled_dot_product_attention(q, k, v)
        return y + q


class PassesTwice(Attention):
    def forward(self, x, cos, sin):
        q, k, _ = self.heads(x)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return F.scaled_dot_product_attention(q, k, k)


class Loops(Attention):
    def forward(self, x, cos, sin):
        q, k, v = self.heads(x)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        for _ in range(3):
            v = F.scaled_dot_product_attention(q, k, v)
        return v


class Captures(Attention):
    def forward(self, x, cos, sin):
        def with_query(y):
            return y + q

        q, k, v = self.heads(x)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        y = F.scaled_dot_product_attention(q, k, v)
        return with_query(y)


class LeavesAutocast(Attention):
    def forward(self, x, cos, sin):
        q, k, v = self.heads(x)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        with torch.autocast(DEVICE, enabled=False):
            return F.scaled_dot_product_attention(q, k, v.float())


class WritesToTable(Attention):
    def forward(self, x, cos, sin):
        (q, k, v), cos = self.heads(x), cos.clone()
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        cos.data.zero_()
        return F.scaled_dot_product_attention(q, k, v)


def small(cls=Attention):
    stock = cls().to(DEVICE)
    model = normswap.patch(copy.deepcopy(stock), kernel="triton")
    return model, stock, (randn(2, 8, 32), randn(1, 8, 16), randn(1, 8, 16))


def runner(model, call, dtype=BF16):
    def run():
        model.zero_grad()
        # With autocast's cache, the two runs of a selective checkpoint differ in stock too.
        with torch.autocast(DEVICE, dtype, cache_enabled=False):
            y = call()
        y.float().square().sum().backward()
        return y, gradients(model)

    return run


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_direct_call_of_sdpa(dtype, compare):
    model, _, inputs = small()
    assert compare(runner(model, lambda: model(*inputs), dtype)) == {(dtype, dtype)}


def test_tables_in_low_precision(compare):
    model, _, (x, cos, sin) = small()
    assert compare(runner(model, lambda: model(x, cos.to(BF16), sin.to(BF16)))) == NEITHER


def test_it_is_as_accurate_as_stock():
    model, stock, (x, *tables) = small()

    class WithTables(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x, *[table.to(x.dtype) for table in tables])

    check_module(WithTables(model), WithTables(stock), x, autocast=True)


@pytest.mark.parametrize(
    "cls",
    [ReadsDtypeFirst, ReadsLater, PassesTwice, Loops, Captures, LeavesAutocast, WritesToTable],
)
def test_any_other_reader_gets_fp32(cls, compare):
    model, stock, inputs = small(cls)
    run = runner(model, lambda: model(*inputs))
    assert compare(run) == (QUERY if cls is ReadsDtypeFirst else NEITHER)
    assert run()[0].dtype is runner(stock, lambda: stock(*inputs))()[0].dtype
    assert "rotary embeddings: 1 taken" in str(normswap.report(model))


def test_a_mask_that_takes_over_sdpa_gets_fp32(compare):
    model, _, inputs = small()
    assert compare(runner(model, lambda: model(*inputs, causal_lower_right(8, 8)))) == NEITHER


def test_a_bad_call_raises_its_own_error():
    model, _, inputs = small()
    with pytest.raises(RuntimeError, match=r"size|shape"), torch.autocast(DEVICE, BF16):
        model(*inputs, randn(3, 5))


def test_a_selective_checkpoint_that_saves_everything(compare):
    def contexts():
        return create_selective_checkpoint_contexts(lambda *args, **kwargs: True)

    def call():
        return checkpoint(model, *inputs, use_reentrant=False, context_fn=contexts)

    model, _, inputs = small()
    assert compare(runner(model, call)) >= BOTH


def test_a_second_derivative(compare):
    model, _, inputs = small()

    def run():
        with sdpa_kernel(SDPBackend.MATH), torch.autocast(DEVICE, BF16):
            y = model(*inputs)
        (first,) = torch.autograd.grad(y.square().sum(), model.qkv.weight, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), model.qkv.weight)

    assert compare(run) == BOTH
