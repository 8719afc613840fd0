"""Jobs as PEFT, bitsandbytes, LLaMA-Factory, Lightning and TorchScript set them up."""

import copy
import functools
import gc

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import normswap
from normswap.cli.timing import pool_bytes
from normswap.replay.reasons import ReplayReason
from normswap.unpad.packing import bucket
from tests import models
from tests.folders import offline, save_model  # noqa: F401
from tests.replay.support import (
    WIDTH,
    Tower,
    assert_refused,
    assert_replayed,
    assert_same_bits,
    autocast,
    checkpointed,
    finish,
    in_every_mode,
    inputs,
    reasons,
    replays,
    trained,
    with_and_without_checkpoints,
)
from tests.replay.test_buckets import padded_batch
from tests.replay.test_models import build
from tests.support import DEVICE, needs_gpu

pytestmark = pytest.mark.usefixtures("offline")
exhaustive = pytest.mark.exhaustive


def language_step(model, step, **options):
    return finish(model, model(**models.batch("llama"), **options).loss)


def adapted(model, **options):
    options = {"target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(r=8, **options)).train()


@pytest.mark.sampled(3)
@with_and_without_checkpoints
@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        pytest.param({"use_dora": True}, 2, id="DoRA"),
        pytest.param({"use_dora": True, "lora_dropout": 0.1}, 2, id="DoRA with dropout"),
        pytest.param({"layer_replication": [(0, 2), (1, 2)]}, 3, id="replicated layers"),
    ],
)
def test_variants_of_lora(options, blocks, reentrant):
    model = adapted(build("llama", reentrant, num_hidden_layers=2), **options)
    assert reasons(assert_same_bits(model, language_step)) == [""] * blocks


@exhaustive
@in_every_mode
@pytest.mark.parametrize("is_nested", [False, True])
def test_qlora(is_nested, reentrant, tmp_path):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_use_double_quant=is_nested,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        save_model(tmp_path, num_hidden_layers=2),
        quantization_config=config,
        device_map={"": DEVICE},
        dtype=torch.bfloat16,
    )
    model = peft.prepare_model_for_kbit_training(
        model, reentrant is not None, {"use_reentrant": reentrant}
    )

    def script(model, step):
        with autocast():
            loss = model(**models.batch("qwen3")).loss
        return finish(model, loss)

    assert_replayed(assert_same_bits(adapted(model, lora_dropout=0.1), script))


def mixture(reentrant, dtype, **options):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = transformers.Qwen3MoeConfig(**models.FAMILIES["qwen3"][1], **sizes, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return checkpointed(model.to(DEVICE), reentrant)


@exhaustive
@with_and_without_checkpoints
@pytest.mark.parametrize(("has_lora", "has_loss"), [(True, False), (False, True), (True, True)])
def test_a_mixture_with_all_linear_adapters_or_its_routers_loss(has_lora, has_loss, reentrant):
    if DEVICE == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("on this card, PyTorch's grouped matmul waits for the GPU")

    def script(model, step):
        output = model(**(padded_batch(0) if has_loss else models.batch("qwen3")))
        routed = [t.detach() for t in (output.aux_loss, *output.router_logits)] if has_loss else []
        return routed, finish(model, output.loss)

    model = mixture(reentrant, torch.bfloat16, output_router_logits=has_loss)
    model = adapted(model) if has_lora else model
    assert_replayed(assert_same_bits(model, script, steps=6, unpad=has_loss))


@needs_gpu
@with_and_without_checkpoints
def test_experts_in_fp16_are_replayed_or_keep_no_memory(reentrant):
    """There the grouped matmul waits, and in a capture transformers would pick another back end."""
    normswap.unpatch(trained(normswap.patch(Tower(), replay=True)))
    gc.collect()
    torch.cuda.empty_cache()
    before = pool_bytes()
    model = assert_same_bits(mixture(reentrant, torch.float16), language_step)
    if any(reasons(model)):
        assert_refused(model, ReplayReason.WAITS)
        assert pool_bytes() <= before


@exhaustive
@with_and_without_checkpoints
def test_a_hybrid_of_mamba_and_attention(reentrant):
    sizes = {k: v for k, v in models.FAMILIES["llama"][1].items() if k != "head_dim"}
    sizes |= {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
    config = transformers.GraniteMoeHybridConfig(
        layer_types=["mamba", "attention"],
        num_local_experts=0,
        shared_intermediate_size=32,
        **sizes,
    )
    model = checkpointed(transformers.GraniteMoeHybridForCausalLM(config).to(DEVICE), reentrant)
    script = functools.partial(language_step, use_cache=False)
    assert_replayed(assert_same_bits(model, script))


def only_where_trained(function, layer):
    """As LLaMA-Factory's: a frozen layer is not checkpointed, and a trained one's input is marked."""

    @functools.wraps(function)
    def wrapper(forward, x, *args, **kwargs):
        if not any(weight.requires_grad for weight in layer.parameters()):
            return forward(x, *args)
        return function(forward, x.requires_grad_(), *args, **kwargs)

    return wrapper


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("wraps_a_partial", [False, True])
def test_a_wrapper_around_the_checkpoint(wraps_a_partial, reentrant):
    def wrap(model):
        for layer in model.model.layers:
            if wraps_a_partial:
                inner = functools.partial(checkpoint, use_reentrant=reentrant)
                function = only_where_trained(inner, layer)
            else:
                inner = only_where_trained(checkpoint, layer)
                function = functools.partial(inner, use_reentrant=reentrant)
            layer._gradient_checkpointing_func = function
        return model

    model = build("llama", reentrant)
    model.model.layers[0].requires_grad_(False)
    assert reasons(assert_same_bits(model, language_step, prepare=wrap))[1:] == ["", ""]


def test_a_cache_that_was_left_on_is_filled_as_usual():
    def script(model, step):
        output = model(**models.batch("llama"))
        layers = output.past_key_values.layers
        cached = [(layer.keys.detach(), layer.values.detach()) for layer in layers]
        return cached, finish(model, output.loss)

    assert_replayed(assert_same_bits(build("llama", None, use_cache=True), script))


def test_a_cache_that_a_second_forward_reads():
    """The gradients flow through the first forward's keys and values."""

    def script(model, step):
        first = model(**models.batch("llama"))
        if step < 3:
            return finish(model, first.loss)
        second = model(**models.batch("llama"), past_key_values=first.past_key_values)
        return finish(model, first.loss + second.loss)

    assert_same_bits(build("llama", None, use_cache=True), script, steps=8)


def padded(*lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, 50, mask.shape) * mask
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def unpads(model):
    return {e.backend for e in normswap.report(model).sites if e.computes == "unpad"} == {"packed"}


@with_and_without_checkpoints
def test_nans_of_a_fuller_batch_do_not_spread_from_the_filler_rows(reentrant):
    def script(model, step):
        if step > 4:
            table = model.get_input_embeddings().weight.data
            values = table.clone()
            table.fill_(torch.nan)
            model(**padded(24, 20, 18)).loss.backward()
            table.copy_(values)
            model.zero_grad()
        return finish(model, model(**padded(24, 5 + step, 6)).loss)

    assert bucket(24 + 20 + 18) == bucket(24 + 5 + 6)
    model = build("llama", reentrant, num_hidden_layers=2).bfloat16()
    model = assert_same_bits(model, script, steps=7, unpad=True)
    assert_replayed(model)
    assert unpads(model)


@needs_gpu
@with_and_without_checkpoints
def test_a_bucket_at_which_cudnns_masked_attention_gives_nans(reentrant):
    """That happens at lengths of 64 modulo 128, which the padded batch does not have."""
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

    def script(model, step):
        with sdpa_kernel(backends, set_priority=True):
            result = finish(model, model(**padded(40, 9, 3 + step)).loss)
        assert all(gradient.isfinite().all() for gradient in result["gradients"].values())
        return result

    assert bucket(40 + 9 + 3) == 64
    model = build("llama", reentrant, num_hidden_layers=2, head_dim=64).bfloat16()
    model = assert_same_bits(model, script, steps=7, unpad=True)
    assert_replayed(model)
    assert unpads(model)


@with_and_without_checkpoints
@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_a_second_fit_after_lightning_has_moved_the_model_to_the_cpu(reentrant, pools):
    import lightning

    from tests.integrations.lightning_module import QUIET

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.tower, self.found = Tower(reentrant=reentrant), []

        def training_step(self, batch):
            return self.tower(batch)

        def on_train_epoch_end(self):
            self.found.append(reasons(self) if replays(self) else None)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    usual, rows = Module(), torch.randn(12, 8, WIDTH)
    replayed = copy.deepcopy(usual)
    for module, replay in ((usual, False), (replayed, True)):
        torch.manual_seed(1)
        for _ in range(2):
            lightning.Trainer(
                callbacks=[normswap.NormSwap(replay=replay)],
                accelerator=DEVICE,
                devices=1,
                max_epochs=1,
                enable_checkpointing=False,
                **QUIET,
            ).fit(module, torch.utils.data.DataLoader(rows, batch_size=2))
            assert not pools
    torch.testing.assert_close(replayed.state_dict(), usual.state_dict(), rtol=0, atol=0)
    assert replayed.found == [[""] * 3] * 2


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(3)
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.sin().mean()


@pytest.mark.parametrize("replay", [None, True])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_model_that_has_been_replayed_can_be_scripted(replay):
    model, x = trained(normswap.patch(Scriptable().to(DEVICE), replay=replay)), inputs()
    if replay:
        assert_replayed(model)
    expected = model(x)
    torch.testing.assert_close(torch.jit.script(model)(x), expected)
    torch.testing.assert_close(model(x), expected)
