"""Small models of popular types. Each is replayed bit for bit, or refused with a reason."""

import pytest
import torch
import transformers

from normswap.replay.reasons import ReplayReason
from tests import models
from tests.replay.support import assert_same_bits, checkpointed, finish, reasons
from tests.support import DEVICE

REPLAYED = """
    llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo olmo2 granite cohere stablelm
    starcoder2 gpt2 gpt_neox opt smollm3 glm4 helium bert roberta xlm-roberta distilbert electra
    modernbert vit deit dinov2 clip_vision_model siglip_vision_model
""".split()  # noqa: SIM905
MIXTURES = ["mixtral", "qwen3_moe", "olmoe"]
OTHERS = [*MIXTURES, "falcon", "bloom", "gptj", "t5", "bart", "deberta-v2", "beit"]


SIZES = {
    **models.FAMILIES["llama"][1],
    **models.FAMILIES["vit"][1],
    **models.FAMILIES["t5"][1],
    "num_hidden_layers": 4,
    **dict.fromkeys(["ffn_dim", "hidden_dim", "moe_intermediate_size"], 96),
    **dict.fromkeys(["word_embed_proj_dim", "pooler_hidden_size"], 64),
    **dict.fromkeys(["num_experts", "num_local_experts"], 4),
    "num_experts_per_tok": 2,
    "rotary_dim": 16,
    "use_cache": False,
}


def small_model(kind):
    default = transformers.AutoConfig.for_model(kind)
    names = {*vars(default), *default.attribute_map}
    config = type(default)(**{name: size for name, size in SIZES.items() if name in names})
    model = checkpointed(transformers.AutoModel.from_config(config).to(DEVICE))
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(2, 3, 16, 16, device=DEVICE)}
    names = ["input_ids", *["decoder_input_ids"] * config.is_encoder_decoder]
    return model, {name: torch.randint(3, 50, (2, 8), device=DEVICE) for name in names}


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", REPLAYED + OTHERS)
def test_a_popular_type(kind, record_property):
    model, batch = small_model(kind)

    def script(model, step):
        return finish(model, model(**batch)[0].sin().mean())

    found = reasons(assert_same_bits(model, script, steps=3))
    record_property("reasons", sorted(set(found)))
    assert "" in found or kind in OTHERS, found
    # While a graph is captured, transformers 5.27 runs fp32 experts in another back end.
    assert str(ReplayReason.REPLAY_DIFFERS) not in found or kind in MIXTURES
