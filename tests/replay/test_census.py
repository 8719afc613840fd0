"""Small models of popular types. Each is replayed bit for bit, or refused with a reason."""

import contextlib
import itertools

import pytest
import torch
import transformers
from torch.utils._pytree import tree_map_only

from benchmarks.census.batches import guess_batches
from benchmarks.census.shrink import small_configs
from tests.replay.support import assert_same_bits, checkpointed, finish, reasons
from tests.support import DEVICE

REPLAYED = """
    llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo olmo2 granite cohere stablelm
    starcoder2 gpt2 gpt_neox opt smollm3 glm4 helium bert roberta xlm-roberta distilbert electra
    modernbert vit deit dinov2 clip_vision_model siglip_vision_model
""".split()  # noqa: SIM905
OTHERS = "mixtral qwen3_moe olmoe falcon bloom gptj t5 bart whisper deberta-v2 beit".split()  # noqa: SIM905


def small_model(kind):
    """The first small config and batch with which the stock model runs."""
    for config in itertools.islice(small_configs(transformers.CONFIG_MAPPING[kind]), 2):
        with contextlib.suppress(Exception):
            model = checkpointed(transformers.AutoModel.from_config(config).to(DEVICE))
            for batch in guess_batches(model):
                batch = tree_map_only(torch.Tensor, lambda t: t.to(DEVICE), batch)
                with contextlib.suppress(Exception):
                    model(**batch)
                    return model, batch
    raise AssertionError(f"no small {kind} runs")


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", REPLAYED + OTHERS)
def test_a_popular_type(kind, record_property):
    model, batch = small_model(kind)

    def script(model, step):
        return finish(model, model(**batch)[0].sin().mean())

    found = reasons(assert_same_bits(model, script, steps=3))
    record_property("reasons", sorted(set(found)))
    assert "" in found or kind in OTHERS, found
    assert not any("failed" in reason or "trial" in reason for reason in found), found
