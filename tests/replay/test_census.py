"""Small models of popular types. Each is replayed bit for bit, or refused with a reason."""

import peft
import pytest
import torch
import transformers

from normswap.replay.reasons import ReplayReason
from tests import models
from tests.replay.support import assert_same_bits, autocast, checkpointed, finish, reasons
from tests.support import DEVICE

REPLAYED = """
    llama mistral ministral qwen2 qwen3 qwen3_5_text gemma gemma2 gemma3_text gemma4_text phi phi3
    olmo olmo2 olmo3 granite cohere cohere2 stablelm starcoder2 gpt2 gpt_bigcode gpt_neox opt
    smollm3 glm glm4 helium lfm2 nemotron exaone4 ernie4_5 arcee apertus seed_oss persimmon biogpt
    bert roberta xlm-roberta camembert distilbert electra ernie modernbert esm vit deit dinov2 ijepa
    clip_vision_model siglip_vision_model
""".split()  # noqa: SIM905
MIXTURES = ["mixtral", "qwen3_moe", "olmoe"]
OTHERS = ["falcon", "bloom", "gptj", "t5", "bart", "deberta-v2", "beit", "mpt"]

SIZES = {
    **models.FAMILIES["llama"][1],
    **models.FAMILIES["vit"][1],
    **models.FAMILIES["t5"][1],
    "num_hidden_layers": 4,
    **dict.fromkeys(["ffn_dim", "hidden_dim", "moe_intermediate_size"], 96),
    **dict.fromkeys(
        ["word_embed_proj_dim", "pooler_hidden_size", "vocab_size_per_layer_input"], 64
    ),
    **dict.fromkeys(["num_experts", "num_local_experts"], 4),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "global_head_dim"], 32),
    **dict.fromkeys(["rotary_dim", "hidden_size_per_layer_input"], 16),
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}


def small_model(kind):
    default = transformers.AutoConfig.for_model(kind)
    names = {*vars(default), *default.attribute_map}
    config = type(default)(**{name: size for name, size in SIZES.items() if name in names})
    model = transformers.AutoModel.from_config(config).to(DEVICE).train()
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(2, 3, 16, 16, device=DEVICE)}
    names = ["input_ids", *["decoder_input_ids"] * config.is_encoder_decoder]
    return model, {name: torch.randint(3, 50, (2, 8), device=DEVICE) for name in names}


def census(model, batch, is_mixed=False):
    def script(model, step):
        with autocast(is_mixed):
            loss = model(**batch)[0].float().sin().mean()
        return finish(model, loss)

    found = reasons(assert_same_bits(model, script, steps=4))
    assert str(ReplayReason.REPLAY_DIFFERS) not in found
    return found


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_checkpointed", [True, False], ids=["checkpointed", "plain"])
@pytest.mark.parametrize("kind", REPLAYED + MIXTURES + OTHERS)
def test_a_popular_type(kind, is_checkpointed):
    model, batch = small_model(kind)
    # A recurrent layer reads its cache, which only checkpointing turns off.
    batch |= {"use_cache": False} if kind == "qwen3_5_text" else {}
    found = census(checkpointed(model) if is_checkpointed else model, batch)
    assert set(found) == {""} or kind not in REPLAYED, found


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma4_text", "qwen3_moe"])
def test_with_lora_in_bf16(kind):
    model, batch = small_model(kind)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(checkpointed(model.bfloat16()), config).train()
    # The grouped matmul reads its offsets on the host, on all but Hopper and newer cards.
    waits = kind in MIXTURES and (DEVICE == "cpu" or torch.cuda.get_device_capability() < (9, 0))
    found = census(model, batch, is_mixed=True)
    assert set(found) == {""} or waits, found
