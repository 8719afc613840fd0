"""Real families, masks and precisions: the loss and every gradient against the padded model."""

import copy
import itertools

import peft
import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import normswap
from normswap.unpad import gain, masks
from normswap.unpad.packing import bucket
from normswap.unpad.reasons import UnpadReason
from tests.folders import offline  # noqa: F401
from tests.support import DEVICE, InFloat64, assert_accurate, needs_gpu
from tests.unpad.conftest import attend_within_bounds
from tests.unpad.support import (
    LENGTHS,
    Tower,
    assert_padded,
    assert_same_step,
    assert_unpadded,
    backward,
    checkpointed,
    language_model,
    loss_of,
    real_tokens,
    reasons,
    rows,
    started,
    text,
    train_beside,
)

BOTH_SIDES = [text(), text(side="left"), text((7, 30, 2, 11))]
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 50,
    "pad_token_id": 0,
}
GROUPED = {**SMALL, "num_key_value_heads": 2, "head_dim": 16}
MIXTURE = {**GROUPED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def other_model(family, head="CausalLM", **options):
    config = transformers.AutoConfig.for_model(family, **options)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).to(DEVICE).train()


def with_lora(model, dropout=0.0):
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout
    )
    return peft.get_peft_model(model, config).train()


def sliding_encoder():
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
    return other_model("modernbert", "MaskedLM", local_attention=8, **SMALL, **tokens)


MODELS = {
    "llama": language_model,
    "bert": lambda: language_model("bert"),
    "gpt2": lambda: language_model("gpt2"),
    "window": lambda: language_model("mistral", sliding_window=6),
    "two masks": lambda: language_model(
        "gemma3_text", sliding_window=6, layer_types=["sliding_attention", "full_attention"]
    ),
    "window both ways": sliding_encoder,
    "mixture": lambda: other_model("qwen3_moe", **MIXTURE),
    "lora": lambda: with_lora(language_model("qwen3")),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model_with_either_padding(name):
    assert_unpadded(train_beside(MODELS[name](), BOTH_SIDES))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize("hooked", [False, True])
def test_checkpoints_of_both_kinds(name, reentrant, hooked):
    def hook(model):
        for module in model.modules():
            if hooked and isinstance(module, transformers.GradientCheckpointingLayer):
                module.register_forward_hook(lambda _, args, y: y * torch.ones_like(args[0]))

    stock = checkpointed(MODELS[name](), reentrant)
    assert_unpadded(train_beside(stock, BOTH_SIDES, prepare=hook))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_the_packed_input(reentrant):
    batch, saved = text((200, 9, 9)), []
    model = started(Tower().checkpoint_layers(reentrant), batch)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        model(**batch)
    assert saved.count((1, 256, 32)) == 3
    assert saved.count((3, 200, 32)) == 1, "only the final norm's input is padded"


def assert_as_accurate_as_stock(stock, batch, dtype, autocast=False, **options):
    def results(model, context):
        with context:
            output = model(**batch)
        gradients = backward(model, output.loss * 64)
        del gradients["loss"]
        logits = output.logits.detach()[batch["attention_mask"].bool()]
        return logits, torch.cat([g.flatten() for g in gradients.values()])

    def precision():
        return torch.autocast(DEVICE, dtype, enabled=autocast)

    def loss(model, batch):
        with precision():
            return loss_of(model, batch)

    stock = stock if autocast else stock.to(dtype)
    ours = started(stock, batch, loss, **options)
    stock.load_state_dict(ours.state_dict())
    double = copy.deepcopy(stock).double()
    if getattr(double.config, "num_experts", 0):
        double.set_experts_implementation("eager")
    exact = results(double, InFloat64())
    for triple in zip(results(ours, precision()), results(stock, precision()), exact, strict=True):
        assert_accurate(*triple)
    assert_unpadded(ours)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", [name for name in MODELS if name != "mixture"])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, True)]
)
def test_flash_attention_meets_the_accuracy_rule(name, dtype, autocast, flash_calls):
    batch = text((300, 41, 130, 1), "left" if autocast else "right")
    assert_as_accurate_as_stock(MODELS[name](), batch, dtype, autocast)
    assert flash_calls[-1][0][0] == bucket(472)


@pytest.mark.parametrize("kernel", ["pytorch", "auto"])
def test_a_mixture_in_bf16(kernel, flash_calls):
    """Each token goes to every expert, so that no rounding changes its route."""
    stock = other_model("qwen3_moe", **{**MIXTURE, "num_experts_per_tok": 4})
    assert_as_accurate_as_stock(stock, text((300, 41, 130)), torch.bfloat16, kernel=kernel)
    many = other_model("qwen3_moe", **{**MIXTURE, "num_experts": 64, "num_experts_per_tok": 8})
    loss_of(ours := started(many.bfloat16(), kernel=kernel), text())
    assert_unpadded(ours)


@pytest.mark.parametrize(
    ("weight", "kernel"),
    [
        (None, "pytorch"),
        pytest.param("gate_up_proj", "pytorch", marks=pytest.mark.exhaustive),
        pytest.param("gate_up_proj", "triton", marks=pytest.mark.exhaustive),
    ],
)
def test_a_mixture_with_lora_on_its_experts(weight, kernel):
    """PEFT parametrises a weight for each call, which also moves it behind the others."""
    targets = {"target_modules": [], "target_parameters": [weight]} if weight else {}
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **targets}
    mixture = other_model("qwen3_moe", **{**MIXTURE, "num_hidden_layers": 1})
    stock = peft.get_peft_model(checkpointed(mixture), peft.LoraConfig(**options)).train()
    assert_unpadded(train_beside(stock, BOTH_SIDES[:2], kernel=kernel))


def test_grouped_keys_and_values_are_not_repeated(flash_calls):
    loss_of(started(language_model().bfloat16()), text())
    assert flash_calls[-1] == ((64, 4, 32), (64, 2, 32))


@pytest.mark.parametrize("head", [20, 264])
def test_heads_that_flash_attention_refuses(head, flash_calls):
    assert_as_accurate_as_stock(language_model(head_dim=head), text(), torch.bfloat16)
    assert not flash_calls


@needs_gpu
def test_a_card_without_flash_attention(flash_calls):
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        assert_as_accurate_as_stock(language_model(), text(), torch.float16)
    assert not flash_calls


@pytest.mark.exhaustive
def test_with_our_kernels_and_lora():
    stock = with_lora(checkpointed(language_model("qwen3", num_hidden_layers=1)))
    assert_unpadded(train_beside(stock, BOTH_SIDES[:2], kernel="triton"))


@pytest.mark.exhaustive
def test_qlora(tmp_path):
    pytest.importorskip("bitsandbytes")
    language_model().save_pretrained(tmp_path)
    quantized = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=quantized, device_map={"": DEVICE}, dtype=torch.float32
    )
    stock = with_lora(checkpointed(stock))
    ours = started(stock)
    peft.set_peft_model_state_dict(stock, peft.get_peft_model_state_dict(ours))
    results = [backward(model, loss_of(model, text())) for model in (ours, stock)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert_unpadded(ours)


def test_a_hybrids_attention_is_unpadded_and_its_recurrence_is_not():
    sizes = dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16)
    sizes |= dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2)
    layers = ["full_attention", "linear_attention"]
    stock = other_model("qwen3_5_text", layer_types=layers, **GROUPED, **sizes)
    assert [bool(why) for why in reasons(train_beside(stock, BOTH_SIDES))] == [False, True]


def test_llama_4s_scale_that_starts_at_a_length():
    """It is 1 for all of these batches, but the packed row would reach it."""
    options = {"no_rope_layers": [1, 0], "floor_scale": 8192, "intermediate_size_mlp": 96}
    stock = other_model("llama4_text", num_local_experts=2, use_cache=False, **GROUPED, **options)
    assert reasons(train_beside(stock, BOTH_SIDES)) == ["", str(UnpadReason.POSITIONS)]


def test_a_vision_language_model_with_multimodal_positions():
    rotary = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    tokens = {"image_token_id": 2, "vision_start_token_id": 1}
    words = {**SMALL, "num_key_value_heads": 2, "rope_parameters": rotary}
    stock = other_model(
        "qwen2_vl", "ImageTextToText", text_config=words, vision_config=vision, **tokens
    )
    batch = text()
    batch["input_ids"][0, 1:6] = torch.tensor([1, 2, 2, 2, 2])
    batch["mm_token_type_ids"] = (batch["input_ids"] == 2).int()
    batch["pixel_values"] = torch.randn(16, 24, device=DEVICE)
    batch["image_grid_thw"] = torch.tensor([[1, 4, 4]], device=DEVICE)
    assert_unpadded(train_beside(stock, [batch] * 2).model.language_model)


def test_an_encoder_is_unpadded_and_a_decoder_that_attends_to_it_is_not():
    batch = text()
    batch |= {"decoder_attention_mask": batch["attention_mask"]}
    ours = train_beside(language_model("bart", dropout=0.0), [batch] * 2)
    assert_unpadded(ours.model.encoder)
    assert "" not in reasons(ours.model.decoder)


def test_eager_attention_stays_padded():
    ours = train_beside(language_model(attn_implementation="eager"), BOTH_SIDES)
    assert_padded(ours, UnpadReason.MASK_KIND)


def test_positions_that_start_at_an_offset_or_after_left_padding():
    left = text(side="left")
    counted = {**left, "position_ids": (left["attention_mask"].cumsum(1) - 1).clamp(min=0)}
    shifted = {**left, "position_ids": torch.arange(100, 119, device=DEVICE)[None]}
    assert_unpadded(train_beside(language_model(), [left, counted, shifted]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_that_a_collator_has_packed(dtype, flash_calls):
    positions = torch.cat([torch.arange(n) for n in (9, 1, 14, 20, 4)]).view(2, 24).to(DEVICE)
    batch = {**text((24, 24)), "position_ids": positions, "use_cache": False}
    stock = language_model()
    stock.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "attention_mask": None}), with_kwargs=True
    )
    if dtype is torch.float32:
        assert_unpadded(train_beside(stock, [batch] * 2))
    else:
        assert_as_accurate_as_stock(stock, batch, dtype)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_batch_of_one_is_rounded_up_to_a_bucket(name, flash_calls):
    ours = train_beside(MODELS[name](), [text((n,)) for n in (19, 30, 70)])
    assert_unpadded(ours)
    for length in (65, 100, 128):
        assert_as_accurate_as_stock(MODELS[name](), text((length,)), torch.bfloat16)
        assert flash_calls[-1][0][0] == 128


def test_buckets_are_few_and_waste_little():
    sizes = [bucket(tokens) for tokens in range(1, 2**15)]
    assert all(0 <= size - tokens < max(64, tokens / 16) for tokens, size in enumerate(sizes, 1))
    assert len(set(sizes)) == 16 + 5 * 16


def test_buckets_lie_further_apart_where_filler_is_cheap():
    sizes = [bucket(tokens, spare=300) for tokens in range(1, 2**15)]
    assert sorted(set(sizes))[8:18] == [640, 768, 896, 1024, 1280, 1536, 1792, 2048, 2304, 2560]
    for tokens, size in enumerate(sizes, 1):
        assert 0 <= size - tokens < max(64, tokens / 16, min(300, tokens / 4))


@pytest.mark.parametrize("lengths", [[129] * 255 + [120], [8200], [1100, 1000]])
def test_cheap_filler_makes_no_batch_larger_than_it_was_padded(lengths, monkeypatch):
    monkeypatch.setattr(gain, "flops_per_second", lambda *_: 1e18)
    kept = real_tokens(lengths)
    x, sequences = torch.empty(*kept.shape, 8), masks.read(kept, torch.zeros_like(kept))
    assert gain.size_for(10**6, x, sequences) <= max(kept.numel(), bucket(sum(lengths)))


def test_an_empty_row_a_full_bucket_and_no_padding():
    stock = language_model()
    ours = train_beside(stock, [text(), text((9, 0, 4)), text((40, 24))])
    assert_unpadded(ours)
    assert_same_step(ours, stock, text((8, 8)))
    assert_padded(ours, UnpadReason.NO_PADDING)


def test_a_mask_with_a_hole_runs_padded():
    kept, stock = real_tokens(), language_model()
    kept[0, 4:7] = False
    holed = text(kept=kept)
    holed["labels"][0, 7] = -100
    ours = train_beside(stock, [text(), holed])
    assert_padded(ours, UnpadReason.MASK_PATTERN)
    assert_same_step(ours, stock, text())
    assert_unpadded(ours)


@pytest.mark.parametrize("kind", range(3))
def test_any_change_to_one_element_of_a_mask_is_followed_or_refused(kind):
    """Bidirectional image tokens and prefixes are such changes."""
    stock, batch = Tower(), text((6, 3, 4), "left" if kind % 2 else "right")
    ours, kept = started(stock, batch), batch["attention_mask"].bool()
    plain = kept[:, None, None].expand(-1, 1, 6, -1)
    plain = [plain.tril(), plain, plain.tril().triu(-2)][kind]
    outcomes = set()
    for i, j in itertools.product(kept[2].nonzero().flatten().tolist(), range(6)):
        if i != j:
            mask = plain.clone()
            mask[2, 0, i, j] ^= True
            assert_same_step(ours, stock, {**batch, "mask": mask})
            outcomes |= set(reasons(ours))
    assert str(UnpadReason.MASK_PATTERN) in outcomes
    assert_same_step(ours, stock, {**batch, "mask": plain.contiguous()})
    assert_unpadded(ours)


def test_the_report_gives_each_blocks_share():
    ours = train_beside(language_model(), [text()] * 2)
    assert [row.dropped for row in rows(ours)] == [pytest.approx(1 - sum(LENGTHS) / 57)] * 2
    assert "37% of tokens dropped" in str(normswap.report(ours))
    assert "blocks to unpad: 2 taken, 0 left" in normswap.report(ours).summary


@pytest.fixture
def flash_attn(monkeypatch, offline):  # noqa: F811
    """The package's functions, beneath transformers' own code for it."""
    utils = transformers.modeling_flash_attention_utils

    def varlen(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p=0.0,
        softmax_scale=None,
        causal=False,
    ):
        bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return attend_within_bounds(q, k, v, *bounds, dropout_p, causal, softmax_scale)[0]

    functions = varlen, varlen, varlen, utils._pad_input, utils._unpad_input
    monkeypatch.setattr(utils, "_lazy_imports", lambda *_, **__: functions)
    monkeypatch.setattr(utils, "_loaded_implementation", None)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_flash_attention_2s_masks(name, flash_attn):
    stock = MODELS[name]()
    stock.config._attn_implementation = "flash_attention_2"
    assert_unpadded(train_beside(stock, BOTH_SIDES))
