"""Losses and loops that are written to break unpadding, and when it starts."""

import concurrent.futures
import copy
import gc
import pickle
import warnings
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F

import normswap
from normswap.unpad import gain, masks
from normswap.unpad.reasons import UnpadReason
from normswap.unpad.stack import Stack, maskable_blocks
from tests.models import gradients
from tests.support import DEVICE, ROOT, needs_gpu
from tests.unpad.support import (
    Block,
    CheckpointedWhole,
    Tower,
    assert_padded,
    assert_same_step,
    assert_unpadded,
    backward,
    checkpointed,
    language_model,
    loss_of,
    patched,
    reasons,
    rows,
    started,
    text,
    train_beside,
    update,
)
from tests.unpad.test_models import MIXTURE, other_model, with_lora


def unlabelled(batch):
    return {name: value for name, value in batch.items() if name != "labels"}


def mean_without_mask(model, batch):
    return model(**unlabelled(batch)).logits.mean(1).square().mean()


def middle_layers_padding(model, batch):
    output = model(**batch, output_hidden_states=True)
    return output.loss + 1e-6 * output.hidden_states[1][1, -1].square().mean()


def routers_without_mask(model, batch):
    output = model(**batch, output_router_logits=True)
    return output.loss + output.router_logits[-1].logsumexp(-1).square().mean()


def mixture():
    return other_model("qwen3_moe", router_aux_loss_coef=0.5, **MIXTURE)


READERS = [
    (language_model, mean_without_mask),
    (language_model, middle_layers_padding),
    (mixture, routers_without_mask),
]


@pytest.mark.parametrize(("build", "loss"), READERS)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_loss_that_reads_padding_is_never_unpadded(build, loss, checkpoints):
    stock = checkpointed(build()) if checkpoints else build()
    assert_padded(train_beside(stock, [text()] * 3, loss), UnpadReason.READS_PADDING)


@pytest.mark.parametrize(("build", "loss"), READERS)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_loss_that_starts_to_read_padding_raises_in_the_backward(build, loss, checkpoints):
    ours = started(checkpointed(build()) if checkpoints else build())
    late = loss(ours, text())
    with pytest.raises(RuntimeError, match="unpad=False"):
        late.backward()
    backward(ours, loss_of(ours, text()))
    assert_unpadded(ours)


def test_it_raises_before_an_optimizer_that_steps_in_the_backward():
    ours = started(language_model())
    for parameter in ours.model.layers.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: pytest.fail("a weight was updated"))
    with pytest.raises(RuntimeError, match="unpad=False"):
        mean_without_mask(ours, text()).backward()


def test_patching_again_begins_a_new_job():
    stock = language_model()
    ours = normswap.patch(train_beside(stock, [text()] * 2), kernel="pytorch", unpad=True)
    for _ in range(2):
        assert_same_step(ours, stock, text(), mean_without_mask)
        update(ours)
    assert_padded(ours, UnpadReason.READS_PADDING)


def badly_labelled(side):
    """On the right, the pad token is also the end token. On the left, the first token has a label."""
    batch = text(side=side)
    everywhere = batch["input_ids"]
    return {**batch, "labels": everywhere.where(everywhere > -(side == "right"), -100)}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["plain", "peft"])
def test_labels_on_padding_that_first_come_in_the_tenth_step(side, wrap):
    stock = wrap(language_model())
    ours = train_beside(stock, [text(side=side)] * 9 + [badly_labelled(side)])
    assert_padded(ours, UnpadReason.LABELS)
    assert_same_step(ours, stock, text(side=side))
    assert_unpadded(ours)


@pytest.mark.parametrize("side", ["right", "left"])
def test_labels_on_padding_from_the_start(side):
    ours = train_beside(language_model(), [badly_labelled(side)] * 3)
    assert_padded(ours, UnpadReason.READS_PADDING)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_all_the_blocks(reentrant):
    stock = CheckpointedWhole(reentrant)
    ours = train_beside(stock, [text(), text(), badly_labelled("right")])
    assert_padded(ours, UnpadReason.LABELS)
    assert_same_step(ours, stock, text())
    assert_unpadded(ours)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_routers_loss_that_leaves_padding_out(checkpoints):
    batch = {**text(), "output_router_logits": True, "output_hidden_states": True}
    stock = checkpointed(mixture()) if checkpoints else mixture()
    ours = train_beside(stock, [batch] * 3)
    assert_unpadded(ours)
    stock.load_state_dict(ours.state_dict())
    kept, outputs = batch["attention_mask"].bool(), [model(**batch) for model in (ours, stock)]
    routed = [[t[kept.flatten()] for t in output.router_logits] for output in outputs]
    hidden = [[t[kept] for t in output.hidden_states] for output in outputs]
    torch.testing.assert_close([routed[0], hidden[0]], [routed[1], hidden[1]])


def test_gradients_of_hidden_states_can_be_asked_for():
    stock = language_model()
    ours, results = started(stock), []
    stock.load_state_dict(ours.state_dict())
    for model in (ours, stock):
        output = model(**text(), output_hidden_states=True)
        results.append(torch.autograd.grad(output.loss, output.hidden_states))
    torch.testing.assert_close(*results)
    assert_unpadded(ours)


def test_padded_positions_can_be_normalised_before_they_are_masked():
    def loss(model, batch):
        h = model.model(**unlabelled(batch)).last_hidden_state
        return (h / h.norm(dim=-1, keepdim=True) * batch["attention_mask"][..., None]).sum()

    assert_unpadded(train_beside(language_model(), [text()] * 3, loss))


def test_a_cache_that_training_fills_serves_a_second_forward():
    def loss(model, batch):
        output = model(**batch, use_cache=True)
        cache = getattr(output, "cache", None) or output.past_key_values
        mask = F.pad(batch["attention_mask"], (0, 2), value=1)
        more = model(batch["input_ids"][:, :2], mask, past_key_values=cache)
        return output.loss + more.logits.square().mean()

    stock = language_model()
    ours = train_beside(stock, [text()] * 3, loss)
    assert all(block.was_unpadded for block in Stack.of(ours.model).blocks.values())


def test_frozen_blocks_stay_padded_since_no_gradient_shows_what_is_read():
    stock = language_model()
    stock.model.requires_grad_(False)
    ours = train_beside(stock, [text()] * 3, mean_without_mask)
    assert_padded(ours, UnpadReason.NO_GRADIENT)


def test_a_head_of_zeros_shows_nothing_in_its_first_step():
    def loss(model, batch):
        return (model(**unlabelled(batch)).logits.mean(1) - 1).square().mean()

    stock = language_model()
    torch.nn.init.zeros_(stock.lm_head.weight)
    assert_padded(train_beside(stock, [text()] * 4, loss), UnpadReason.READS_PADDING)


def test_steps_without_padding_show_nothing():
    batches = [text((8, 8)), text((8,)), text((8,)), text(), text()]
    ours = train_beside(language_model(), batches, mean_without_mask)
    assert_padded(ours, UnpadReason.READS_PADDING)


def test_prompt_tuning_trains_no_weight_beside_the_blocks():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    stock = peft.get_peft_model(language_model(), config).to(DEVICE).train()
    assert_unpadded(train_beside(stock, [text()] * 3))


def test_peft_around_a_bare_backbone():
    def loss(model, batch):
        return model(**unlabelled(batch))[0][batch["attention_mask"].bool()].sin().mean()

    config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules="all-linear")
    stock = peft.get_peft_model(language_model().model, config).train()
    ours = train_beside(stock, [text()] * 3, loss)
    assert reasons(ours) == ["", ""]
    assert not any(module._forward_hooks for module in normswap.unpatch(ours).modules())


OPTIMIZERS = {
    "fused": lambda weights: torch.optim.AdamW(weights, fused=True),
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_it_starts_after_the_first_optimizer_step_and_not_within_it(optimizer):
    ours, seen = patched(language_model()), []
    optimizer = OPTIMIZERS[optimizer](ours.parameters())
    for _ in range(2):
        for _ in range(3):
            loss_of(ours, text()).backward()
            seen.append(reasons(ours)[0])
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert seen == [str(UnpadReason.OBSERVING)] * 3 + [""] * 3


def test_an_overflow_under_loss_scaling_is_no_gradient_on_padding():
    ours, seen = patched(language_model()), []
    optimizer, scaler = torch.optim.SGD(ours.parameters(), 0.1), torch.amp.GradScaler(DEVICE, 4.0)
    for factor in (torch.inf, 1, 1, torch.inf, 1):
        batch = text()
        output = ours(**unlabelled(batch)).logits * batch["attention_mask"][..., None]
        scaler.scale(output.square().mean() * factor).backward()
        seen.append(reasons(ours)[0])
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert seen == [str(UnpadReason.OBSERVING)] * 2 + [""] * 3
    assert all(parameter.isfinite().all() for parameter in ours.parameters())


def test_a_learning_rate_of_zero_agrees_with_a_reference_that_nobody_told_us_of():
    policy = patched(language_model().bfloat16())
    reference, optimizer = copy.deepcopy(policy).eval(), torch.optim.AdamW(policy.parameters(), 0)
    for _ in range(3):
        output = policy(**text())
        with torch.no_grad():
            assert torch.equal(output.logits, reference(**text()).logits)
        output.loss.backward()
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.sampled(5)
def test_gradcache_with_dropout(family, reentrant, dtype, flash_calls):
    """Its gradients are right only if each chunk gives the same embeddings twice."""
    model = language_model(family, attention_dropout=0.3).to(dtype)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.3
    ours = patched(model if reentrant is None else checkpointed(model, reentrant))
    chunks = [text(), text((90, 140, 3)), text((8, 8)), text((11,))]

    def embed(seed):
        torch.manual_seed(seed)
        batch = unlabelled(chunks[seed])
        return (ours(**batch).logits * batch["attention_mask"][..., None]).mean(1)

    for _ in range(3):
        with torch.no_grad():
            first = [embed(seed) for seed in range(len(chunks))]
        ours.zero_grad()
        for seed, expected in enumerate(first):
            (again := embed(seed)).square().sum().backward()
            assert torch.equal(again, expected)
        update(ours)
    assert_unpadded(ours)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_same_dropout(reentrant, flash_calls):
    ours, results = started(language_model(attention_dropout=0.3).bfloat16()), []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(backward(ours, loss_of(ours, text())))
        assert_unpadded(ours)
        checkpointed(ours, reentrant)
    torch.testing.assert_close(*results)


def test_dropout_keeps_its_rate():
    class Drops(Block):
        def forward(self, x, attention_mask):
            return F.dropout(super().forward(x, attention_mask), 0.25)

    ours, seen, batch = started(Tower(Drops)), [], text((200, 90, 30))
    ours.layers[1].register_forward_hook(lambda _, args, y: seen.append(y))
    loss_of(ours, batch)
    dropped = (seen[0][batch["attention_mask"].bool()] == 0).float().mean()
    assert dropped.item() == pytest.approx(0.25, abs=0.02)
    assert_unpadded(ours)


def test_the_same_seed_gives_the_same_run():
    stock, runs = language_model(attention_dropout=0.3), []
    for _ in range(2):
        torch.manual_seed(0)
        ours = started(stock)
        runs.append(loss_of(ours, text()))
    assert torch.equal(*runs)


def test_evaluation_generation_and_inference_run_padded():
    stock = language_model()
    ours = train_beside(stock, [text()] * 2)
    stock.load_state_dict(ours.state_dict())
    prompts = unlabelled(text())
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    uses = [
        lambda model: model.generate(**prompts, **options).logits,
        torch.inference_mode()(lambda model: model(**prompts).logits),
        torch.no_grad()(lambda model: model.eval()(**prompts).logits),
    ]
    for use in uses:
        torch.testing.assert_close(use(ours), use(stock), rtol=0, atol=0)
    assert_unpadded(ours)
    assert torch.equal(ours(**prompts).logits, stock(**prompts).logits)
    assert_padded(ours, UnpadReason.EVAL_MODE)


def test_threads_that_share_a_model():
    stock = checkpointed(language_model())
    ours = train_beside(stock, [text()] * 2)
    stock.load_state_dict(ours.state_dict())
    batches = [text((19, n, 7)) for n in range(2, 14)]

    def step(model, batch):
        return torch.autograd.grad(loss_of(model, batch), list(model.parameters()))

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = list(pool.map(step, [ours] * len(batches), batches))
    torch.testing.assert_close(found, [step(stock, b) for b in batches], rtol=1e-4, atol=1e-5)
    assert not any("forward" in vars(layer) for layer in ours.model.layers)


@pytest.mark.exhaustive
@pytest.mark.parametrize("what", ["model", "forward", "blocks", "wrapped blocks"])
def test_compiled_code_runs_padded(what):
    stock, options = Tower(), {"backend": "aot_eager", "fullgraph": what != "forward"}
    stock = language_model(use_cache=False) if what == "model" else stock
    ours = train_beside(stock, [text()] * 2)
    torch.compiler.reset()
    if what == "model":
        ours.compile(**options)
    elif what == "forward":
        ours.forward = torch.compile(ours.forward, **options)
    elif what == "blocks":
        for layer in ours.layers:
            layer.compile(**options)
    else:
        for layer in ours.layers:
            layer.forward = torch.compile(layer.forward, **options)
    for _ in range(2):
        assert_same_step(ours, stock, text())
    assert "" not in reasons(ours)


def test_a_pass_waits_for_the_gpu_once(monkeypatch):
    ours, reads, read = started(language_model().bfloat16()), [], masks.read
    backward(ours, loss_of(ours, text()))
    monkeypatch.setattr(masks, "read", lambda *args: reads.append(None) or read(*args))
    backward(ours, loss_of(ours, text()))
    assert len(reads) == 1


@needs_gpu
def test_nothing_but_reading_the_mask_waits_for_the_gpu(recwarn):
    ours, batch = started(language_model().bfloat16()), text()
    stock, waits = normswap.unpatch(copy.deepcopy(ours)), []
    for model in (ours, stock):
        backward(model, loss_of(model, batch))
        recwarn.clear()
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            backward(model, loss_of(model, batch))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        waits.append([w.filename for w in recwarn if "called a synchronizing" in str(w.message)])
    assert waits[1]
    assert sorted(waits[0]) == sorted([*waits[1], masks.__file__])


@pytest.mark.parametrize(
    ("weights", "width", "lengths", "pays"),
    [
        (193e6, 4096, (1000, 300, 400, 500, 200, 700, 350, 420), True),
        (193e6, 4096, (1000, 990, 995, 1000), False),
        (50e6, 2048, (1024, 200, 100, 300), True),
        (50e6, 2048, (1024, 1020), True),
        (7e6, 768, (256, *[60] * 31), True),
        (7e6, 768, (512, *[500] * 255), False),
    ],
)
def test_it_pays_with_much_padding_or_a_gpu_that_waits(weights, width, lengths, pays, monkeypatch):
    monkeypatch.setattr(gain, "flops_per_second", lambda *_: 660e12)
    kept = text(lengths)["attention_mask"].bool()
    sequences, x = masks.read(kept, ~kept), torch.empty(*kept.shape, width, device="meta")
    assert pays == gain.pays(weights, x, sequences)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_default_takes_the_batches_that_pay(checkpoints, monkeypatch):
    """On a card that is slow enough for a tiny model to keep it busy."""
    monkeypatch.setattr(Stack, "is_on", lambda *_: True)
    monkeypatch.setattr(gain, "flops_per_second", lambda *_: 2e10)
    monkeypatch.setattr(gain, "_MASKED_SLOWDOWN", 1)
    stock = checkpointed(language_model()) if checkpoints else language_model()
    ours = train_beside(stock, [text((200, 9, 9))] * 2, unpad=None, kernel="auto")
    assert_unpadded(ours)
    for lengths, reason in [
        ((19, 5), ""),
        ((200, 199), UnpadReason.NO_GAIN),
        ((400,), UnpadReason.NO_GAIN),
        ((200, 200), UnpadReason.NO_PADDING),
        ((150, 9, 30), ""),
    ]:
        assert_same_step(ours, stock, text(lengths))
        assert_padded(ours, reason)
        assert not any("forward" in vars(layer) for layer in ours.model.layers)


@needs_gpu
def test_a_tiny_model_leaves_a_real_card_waiting_and_is_unpadded():
    ours = train_beside(language_model(), [text()] * 2, unpad=None, kernel="auto")
    assert_unpadded(ours)


def test_a_mask_that_was_made_in_inference_mode():
    with torch.inference_mode():
        mask = text()["attention_mask"].bool()[:, None, None].expand(-1, 1, 19, -1).tril()
    train_beside(Tower(), [{**text(), "mask": mask}] * 3)


@pytest.mark.parametrize(
    "options", [{"unpad": False}, {"fuse": False}, {"kernel": "pytorch"}, {"device": "cpu"}]
)
def test_it_is_off(options):
    options = dict(options)
    model = normswap.patch(language_model().to(options.pop("device", DEVICE)), **options)
    assert not rows(model)


def test_a_bad_option():
    with pytest.raises(TypeError, match="unpad is None, True or False"):
        normswap.patch(language_model(), unpad="auto")


@pytest.mark.parametrize("replay", [False, True])
def test_it_does_not_depend_on_replay(replay):
    assert_unpadded(train_beside(checkpointed(language_model()), [text()] * 2, replay=replay))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_the_option_and_observes_its_own_job(duplicate):
    stock = language_model()
    twin = duplicate(train_beside(stock, [text()] * 2))
    for expected in (str(UnpadReason.OBSERVING), ""):
        assert_same_step(twin, stock, text())
        assert set(reasons(twin)) == {expected}
        update(twin)


def test_a_model_that_was_pickled_before_there_was_unpadding_loads_with_it_off():
    stored = torch.load(ROOT / "tests/swap/pickles/5a99d9c/replay.pt", DEVICE, weights_only=False)
    assert any(map(maskable_blocks, stored["model"].modules()))
    assert not any(map(Stack.of, stored["model"].modules()))


def test_deleting_the_model_frees_its_weights_at_once():
    ours = train_beside(language_model(), [text()] * 3)
    assert gradients(ours)
    gc.collect()
    gc.disable()
    try:
        weights = [weakref.ref(parameter) for parameter in ours.parameters()]
        del ours
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()
