"""Real families, bit for bit against `replay=False`."""

import peft
import pytest
import torch
import transformers

from tests import models
from tests.replay.support import (
    assert_replayed,
    assert_same_bits,
    autocast,
    checkpointed,
    finish,
    reasons,
)
from tests.support import DEVICE, needs_gpu

exhaustive = pytest.mark.exhaustive


def build(family, reentrant=False, **overrides):
    """With `reentrant=None` it is not checkpointed."""
    model = models.build(family, **{"num_hidden_layers": 3, **overrides}).train()
    return model if reentrant is None else checkpointed(model, reentrant)


def with_lora(model, dropout=0.1):
    config = peft.LoraConfig(
        r=8, target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False
    )
    return peft.get_peft_model(model, config).train()


def loss_of(model, family="qwen3", length=8, mixed=True, **extra):
    with autocast(mixed):
        return model(**models.batch(family, length=length), **extra).loss


def training(family, mixed=True):
    return lambda model, step: finish(model, loss_of(model, family, 8 + (step > 2), mixed))


@pytest.mark.parametrize(
    ("family", "reentrant", "mixed"),
    [
        ("qwen3", False, True),
        ("bert", True, False),
        ("llama", None, True),
        pytest.param("vit", None, True, marks=exhaustive),
        pytest.param("qwen3", True, True, marks=exhaustive),
        pytest.param("llama", False, False, marks=exhaustive),
        pytest.param("bert", False, True, marks=exhaustive),
        pytest.param("vit", False, True, marks=exhaustive),
        pytest.param("gpt2", False, True, marks=exhaustive),
        pytest.param("olmo2", False, True, marks=exhaustive),
    ],
)
def test_a_full_finetune_is_replayed(family, reentrant, mixed):
    # The stand-in for a graph cannot see normswap's kernels, so only a GPU runs them here.
    kernel = "triton" if DEVICE == "cuda" else "pytorch"
    model = assert_same_bits(build(family, reentrant), training(family, mixed), kernel=kernel)
    assert_replayed(model)
    assert kernel in models.backends(model)


@exhaustive
def test_the_encoders_output_gets_its_gradients_in_the_usual_order():
    model = checkpointed(models.build("bart", use_cache=False))
    assert_replayed(assert_same_bits(model, training("bart", mixed=False)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dropout", [0.1, 0.0])
def test_lora_with_accumulation_padding_and_evaluation(dropout):
    def script(model, step):
        mask = torch.ones(2, 8, dtype=torch.long, device=DEVICE)
        mask[0, 7 - step :] = 0
        count = mask.sum() if step % 2 else 10 + step
        loss_of(model.train(), attention_mask=mask, num_items_in_batch=count).backward()
        with torch.no_grad():
            evaluated = loss_of(model.eval())
        return evaluated, finish(model, loss_of(model.train(), length=9))

    model = with_lora(build("qwen3", attention_dropout=0.1).bfloat16(), dropout)
    assert_replayed(assert_same_bits(model, script, steps=3))


@needs_gpu
def test_our_kernel_draws_loras_dropout_in_the_graph(monkeypatch):
    def script(model, step):
        torch.manual_seed(2**64 - 1 - step)
        return finish(model, loss_of(model))

    def refuse(*args):
        raise AssertionError("ATen draws")

    model = with_lora(build("qwen3", attention_dropout=0.1).bfloat16())
    assert_same_bits(model, script, steps=1)
    monkeypatch.setattr("normswap.lora.dropout.Dropout.in_pytorch", refuse)
    assert_replayed(assert_same_bits(model, script))


@needs_gpu
def test_pytorch_draws_it_if_a_capture_cannot_advance_the_generator(monkeypatch):
    def refuse(*args):
        raise RuntimeError("not during a capture")

    monkeypatch.setattr("normswap.runtime.philox.advance_in_capture", refuse)
    model = with_lora(build("qwen3", attention_dropout=0.1).bfloat16())
    assert_replayed(assert_same_bits(model, lambda model, _: finish(model, loss_of(model))))


@exhaustive
def test_packed_sequences():
    def script(model, step):
        positions = torch.tensor([[*range(2 + step), *range(6 - step)]] * 2, device=DEVICE)
        return finish(model, loss_of(model, position_ids=positions, use_cache=False))

    assert_replayed(assert_same_bits(build("qwen3"), script))


@exhaustive
def test_two_forwards_and_a_reference_without_adapters_before_one_backward():
    def script(model, step):
        chosen = loss_of(model)
        with torch.no_grad(), model.disable_adapter():
            reference = loss_of(model)
        return finish(model, (chosen - loss_of(model, length=11) - reference).sigmoid())

    assert_replayed(assert_same_bits(with_lora(build("qwen3")), script, steps=3))


@exhaustive
def test_another_adapter_and_another_attention_back_end_take_effect():
    def script(model, step):
        if step == 3:
            model.set_adapter("other")
        if step == 6:
            model.set_attn_implementation("eager")
        return finish(model, loss_of(model))

    model = with_lora(build("qwen3", num_hidden_layers=2))
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    assert_replayed(assert_same_bits(model.train(), script, steps=10))


def test_sliding_and_full_attention_each_get_a_graph():
    """The window only starts to matter after the blocks have been proved."""
    kinds = ["sliding_attention", "full_attention"] * 2
    model = build("gemma3_text", num_hidden_layers=4, layer_types=kinds, sliding_window=10)

    def script(model, step):
        return finish(model, loss_of(model, length=8 if step < 3 else 16))

    assert_replayed(assert_same_bits(model, script, steps=7))


@exhaustive
def test_each_block_keeps_its_own_scale():
    model = build("gpt2", scale_attn_by_inverse_layer_idx=True)
    assert_replayed(assert_same_bits(model, training("gpt2")))


@exhaustive
def test_dense_blocks_are_replayed_before_experts_that_wait():
    options = {"mlp_only_layers": [0, 1], "num_experts": 4, "num_experts_per_tok": 2}
    options |= {**models.FAMILIES["qwen3"][1], "moe_intermediate_size": 32, "num_hidden_layers": 4}
    config = transformers.Qwen3MoeConfig(**options)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    found = reasons(assert_same_bits(checkpointed(model.to(DEVICE)), training("qwen3", False), 3))
    assert found[:2] == ["", ""]
    assert all("waits for the GPU" in reason for reason in found[2:])


@exhaustive
def test_a_vision_language_model_replays_both_towers():
    text = transformers.LlamaConfig(**models.FAMILIES["llama"][1])
    vision = transformers.CLIPVisionConfig(**models.FAMILIES["vit"][1])
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=49, vision_feature_layer=-1
    )
    model = checkpointed(transformers.LlavaForConditionalGeneration(config).to(DEVICE))

    def script(model, step):
        ids = torch.randint(3, 49, (2, 20), device=DEVICE)
        ids[:, :16] = 49
        pixels = torch.randn(2, 3, 16, 16, device=DEVICE)
        return finish(model, model(input_ids=ids, pixel_values=pixels, labels=ids).loss)

    assert reasons(assert_same_bits(model, script)) == [""] * 4


@exhaustive
def test_attention_maps_that_are_asked_for_are_returned():
    def script(model, step):
        output = model(**models.batch("qwen3"), output_attentions=step == 3)
        return [t.detach() for t in output.attentions or ()], finish(model, output.loss)

    model = build("qwen3")
    model.set_attn_implementation("eager")
    assert_replayed(assert_same_bits(model, script, steps=7))


@needs_gpu
def test_cudnns_attention_with_several_lengths():
    def script(model, step):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            return finish(model, loss_of(model, length=(64, 24)[step % 2]))

    assert_replayed(assert_same_bits(build("qwen3", head_dim=64), script))
