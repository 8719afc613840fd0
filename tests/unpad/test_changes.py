"""Jobs whose weights, arguments or labels change after unpadding has begun, and what stays alive."""

import contextlib
import copy
import gc
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn

import normswap
from normswap.unpad.reasons import UnpadReason
from tests.support import DEVICE, needs_gpu
from tests.unpad.support import (
    WIDTH,
    Block,
    CheckpointedWhole,
    Tower,
    assert_middle_padded,
    assert_padded,
    assert_same_step,
    assert_unpadded,
    backward,
    checkpointed,
    language_model,
    loss_of,
    patched,
    reasons,
    started,
    text,
    train_beside,
    update,
)


def with_two_adapters():
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(language_model(), config)
    model.add_adapter("other", copy.deepcopy(config))
    return model.train()


@pytest.mark.parametrize("reference", ["other", "default"])
def test_a_reference_pass_that_runs_first(reference):
    """As in GRPO with LoRA. PEFT freezes an adapter that it disables, or switches away from."""
    ours = patched(with_two_adapters())
    off = ours.disable_adapter if reference == "default" else contextlib.nullcontext
    for _ in range(4):
        ours.set_adapter(reference)
        with torch.no_grad(), off():
            ours(**text())
        in_reference = reasons(ours)
        ours.set_adapter("default")
        backward(ours, loss_of(ours, text()))
        update(ours)
    assert in_reference == reasons(ours) == ["", ""]


def test_another_adapter_is_trained_than_in_the_first_pass():
    ours = patched(with_two_adapters())
    backward(ours, loss_of(ours, text()))
    ours.set_adapter("other")
    for _ in range(2):
        backward(ours, loss_of(ours, text()))
        update(ours)
    assert_unpadded(ours)


def test_an_optimizer_that_holds_one_weight_in_the_middle():
    ours = patched(language_model(num_hidden_layers=4))
    optimizer = torch.optim.SGD([ours.model.layers[2].self_attn.k_proj.weight], 1.0)
    for _ in range(5):
        backward(ours, loss_of(ours, text()))
        optimizer.step()
    assert_unpadded(ours)


def test_a_backbone_that_is_frozen_later_under_a_head_that_reads_padding():
    def probe(model, batch):
        hidden = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
        return model.lm_head(hidden.mean(1)).square().mean()

    stock = language_model()
    ours = train_beside(stock, [text()] * 2)
    for model in (ours, stock):
        model.model.requires_grad_(False)
    assert_same_step(ours, stock, text(), probe)
    assert_padded(ours, UnpadReason.NO_GRADIENT)
    with torch.no_grad():
        assert torch.equal(probe(ours, text()), probe(stock, text()))
    for model in (ours, stock):
        model.requires_grad_()
    assert_same_step(ours, stock, text())
    assert_unpadded(ours)


class SlicesPositions(Block):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(1, 512, WIDTH))

    def extra(self, h):
        return h + self.table[:, : h.shape[1]]


class EmbedsPositions(SlicesPositions):
    def extra(self, h):
        return h + F.embedding(torch.arange(h.shape[1], device=h.device), self.table[0])


@pytest.mark.parametrize("block", [SlicesPositions, EmbedsPositions])
def test_a_table_of_positions_that_starts_at_zero(block):
    assert_middle_padded(train_beside(Tower(block), [text()] * 3), UnpadReason.POSITIONS)


def test_a_number_that_switches_a_branch_on_after_a_warmup():
    class Shifts(Block):
        def extra(self, h, shift):
            return h + shift * F.pad(h, (0, 0, 1, -1)) if shift else h

    batches = [{**text(), "shift": shift} for shift in (0.0, 0.0, 0.5, 0.6)]
    assert_middle_padded(train_beside(Tower(Shifts), batches), UnpadReason.MIXES)


class Depths(Block):
    """The quarter of each row's tokens that scores highest gets an update."""

    def extra(self, h):
        chosen = h[..., 0].topk(h.shape[1] // 4, dim=1).indices
        return h + torch.zeros_like(h[..., 0]).scatter(1, chosen, 1.0)[..., None] * h.sin()


class MasklessDepths(Depths):
    def forward(self, x, _):
        return x + self.out(self.extra(x))


class JitteredCapacity(Block):
    def extra(self, h):
        asks = (h * torch.empty_like(h).uniform_(0.99, 1.01))[..., 0].flatten() > 0
        return h + (asks & (asks.cumsum(0) <= len(asks) // 3)).view(*h.shape[:2], 1) * h.sin()


class HookedDepths(Depths):
    def __init__(self):
        super().__init__()
        self.out.register_forward_hook(lambda *_: None)


class SomeMaskless(Tower):
    def call(self, layer, x, mask):
        return layer(x, None if isinstance(layer, MasklessDepths) else mask)


@pytest.mark.parametrize("block", [Depths, MasklessDepths, JitteredCapacity, HookedDepths])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_padded_block_that_reads_padding_without_a_gradient(block, reentrant):
    stock = SomeMaskless(block)
    stock = stock if reentrant is None else stock.checkpoint_layers(reentrant)
    batches = [text(), text((19, 3, 12), "left"), text((19, 4, 11))]
    first, middle, last = reasons(train_beside(stock, batches))
    assert (first, bool(middle), last) == (str(UnpadReason.LATER_BLOCK), True, "")


@pytest.mark.parametrize("block", [Block, Depths])
def test_a_layer_that_is_in_the_list_twice(block):
    stock = Tower()
    stock.layers[0] = stock.layers[2] = block().to(DEVICE)
    ours = train_beside(stock, [text()] * 3)
    assert reasons(ours)[1] == ("" if block is Block else str(UnpadReason.LATER_BLOCK))


@needs_gpu
def test_blocks_on_two_devices():
    """The CPU stands for a second GPU. The hooks are those of a `device_map`."""

    def spread(model):
        for module in (model.model.layers[1], model.model.norm, model.lm_head):
            add_hook_to_module(module, AlignDevicesHook("cpu", place_submodules=True))

    ours = train_beside(language_model(use_cache=False), [text()] * 3, prepare=spread)
    assert reasons(ours) == ["", str(UnpadReason.DEVICE)]


def test_an_empty_text_with_a_label_for_its_row():
    stock = transformers.AutoModelForSequenceClassification.from_config(language_model().config)
    stock, labels = stock.to(DEVICE).train(), torch.tensor([0, 1, 1], device=DEVICE)
    ours = train_beside(stock, [{**text(), "labels": labels}] * 2)
    assert_unpadded(ours)
    assert_same_step(ours, stock, {**text((19, 0, 12)), "labels": labels})
    assert_padded(ours, UnpadReason.LABELS)


def test_shift_labels_on_padding_among_the_keywords():
    late = {**text(), "shift_labels": text()["input_ids"]}
    assert_padded(train_beside(language_model(), [text(), text(), late]), UnpadReason.LABELS)


def test_a_decoders_labels_are_not_the_encoders():
    batch = {**text(), "labels": text((7, 19, 3))["labels"]}
    assert_unpadded(train_beside(language_model("bart", dropout=0.0), [batch] * 2).model.encoder)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_two_forwards_with_other_labels_under_an_outer_checkpoint(reentrant, order):
    def both(model, batch):
        batches = [batch, {**batch, "labels": batch["input_ids"]}]
        return sum(model(**each) for each in batches[::order])

    stock = CheckpointedWhole(reentrant)
    ours = train_beside(stock, [text()] * 2)
    assert_unpadded(ours)
    assert_same_step(ours, stock, text(), both)


def test_gradients_for_each_row_in_one_batched_backward():
    def gradients(model, position):
        losses = model(**text()).logits[:, position].square().mean(1)
        weight, rows = model.model.layers[0].mlp.up_proj.weight, torch.eye(3, device=DEVICE)
        return torch.autograd.grad(losses, weight, rows, is_grads_batched=True)

    stock = language_model()
    ours = patched(stock)
    for _ in range(2):
        stock.load_state_dict(ours.state_dict())
        torch.testing.assert_close(gradients(ours, 2), gradients(stock, 2), rtol=1e-4, atol=1e-5)
        backward(ours, loss_of(ours, text()))
        update(ours)
    assert_unpadded(ours)
    with pytest.raises(RuntimeError, match="unpad=False"):
        gradients(ours, -1)


@pytest.mark.parametrize("then", ["evaluation", "training", "no padding"])
@pytest.mark.parametrize("how", ["assign", "delete", "merge"])
def test_weights_that_are_replaced_after_training_are_freed(how, then):
    ours = started(with_two_adapters())
    ours.zero_grad()
    old = weakref.ref(ours.base_model.model.model.layers[0].mlp.up_proj.lora_A["default"].weight)
    if how == "assign":
        ours.load_state_dict(copy.deepcopy(ours.state_dict()), assign=True)
    elif how == "delete":
        ours.set_adapter("other")
        ours.delete_adapter("default")
    else:
        ours = ours.merge_and_unload()
    with torch.set_grad_enabled(then != "evaluation"):
        ours.train(then != "evaluation")(**text((8, 8) if then == "no padding" else (8, 3)))
    gc.collect()
    assert old() is None


def test_the_callers_old_locals_are_freed_before_the_backward():
    class Loop:
        def fit(self, model):
            old = None
            for batch in [text()] * 3:
                logits = model(batch["input_ids"], batch["attention_mask"]).logits
                loss = logits[batch["attention_mask"].bool()].square().mean()
                assert old is None or old() is None
                loss.backward()
                update(model)
                old = weakref.ref(logits)

    Loop().fit(ours := patched(language_model()))
    assert_unpadded(ours)


def test_a_caller_keeps_its_own_locals():
    class Loop:
        def step(self, model):
            kept = locals()
            loss_of(model, text())
            return kept["model"]

    assert Loop().step(ours := patched(language_model())) is ours


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_loss_that_is_kept_after_its_backward_holds_no_more_masks_than_stocks(checkpoints):
    def masks_alive(model):
        masks, total = [], 0
        model.model.layers[0].register_forward_pre_hook(
            lambda _, args, kwargs: masks.append(weakref.ref(kwargs["attention_mask"])),
            with_kwargs=True,
        )
        for _ in range(3):
            loss = loss_of(model, text())
            loss.backward()
            update(model)
            total += loss
        gc.collect()
        return len({id(mask()) for mask in masks if mask() is not None})

    stock = checkpointed(language_model()) if checkpoints else language_model()
    ours = patched(stock)
    assert masks_alive(ours) == masks_alive(stock)
    assert_unpadded(ours)


def test_the_report_describes_the_real_run_and_not_the_verification():
    model = normswap.patch(language_model(), kernel="triton", unpad=True, replay=False)
    with torch.no_grad():
        model(**text())
    model(**text())
    report = normswap.report(model)
    assert {entry.backend for entry in report.swapped} == {"triton"}
    assert not any("mode" in entry.reason for entry in report.sites)


@pytest.mark.parametrize("where", ["head", "block"])
def test_a_lazy_layer(where):
    model = Tower()
    if where == "head":
        model.norm = nn.LazyLinear(4, device=DEVICE)
    else:
        model.layers[1].out = nn.LazyLinear(WIDTH, device=DEVICE)
    normswap.patch(model, kernel="pytorch", unpad=True)
    for _ in range(3):
        backward(model, loss_of(model, text()))
        update(model)
    assert_unpadded(model)


def test_a_sparse_weight():
    stock = Tower()
    ours = patched(stock)
    ours.graph = nn.Parameter(torch.eye(4, device=DEVICE).to_sparse())
    torch.testing.assert_close(loss_of(ours, text()), loss_of(stock, text()))


def test_a_trained_tensor_in_a_tuple_before_the_hidden_states():
    class Modulated(Block):
        def forward(self, gains, x, attention_mask=None):
            return super().forward(x * gains[0], attention_mask)

    class Modulating(Tower):
        def call(self, layer, x, mask):
            gains = [(self.norm.weight.mean(),)] if isinstance(layer, Modulated) else []
            return layer(*gains, x, mask)

    assert_unpadded(train_beside(Modulating(Modulated), [text()] * 3))


def test_a_padded_block_that_begins_to_read_padding():
    class Eager(Block):
        reads = False

        def extra(self, h):
            return h / h.detach().std((0, 1)) if self.reads else h

        def attend(self, q, k, v, mask):
            return (q @ k.mT).masked_fill(~mask, -1e9).softmax(-1) @ v

    ours = train_beside(stock := Tower(Eager), [text()] * 3)
    assert not reasons(ours)[0]
    stock.layers[1].reads = ours.layers[1].reads = True
    loss_of(ours, text())
    assert_same_step(ours, stock, text())


def test_a_block_that_reads_padding_in_another_layout():
    class LengthFirst(Block):
        def forward(self, x, attention_mask=None):
            x = x.transpose(0, 1)
            return super().forward(x / x.detach().std((0, 1)), attention_mask)

    class Transposing(Tower):
        def call(self, layer, x, mask):
            return layer(x.transpose(0, 1) if isinstance(layer, LengthFirst) else x, mask)

    ours = train_beside(Transposing(LengthFirst), [text()] * 3)
    assert reasons(ours)[0] == str(UnpadReason.LATER_BLOCK)


def test_a_block_that_returns_a_statistic_of_all_positions():
    class Measuring(Block):
        def forward(self, x, attention_mask=None):
            return super().forward(x, attention_mask), x.detach().square().mean()

    class Scaling(Tower):
        def call(self, layer, x, mask):
            return torch.mul(*layer(x, mask)) if isinstance(layer, Measuring) else layer(x, mask)

    ours = train_beside(Scaling(Measuring), [text()] * 3)
    assert reasons(ours)[0] == str(UnpadReason.LATER_BLOCK)
