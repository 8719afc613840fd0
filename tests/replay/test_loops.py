"""Training loops other than one forward and one backward through all blocks."""

import copy

import pytest
import torch
from torch import nn

import normswap
from tests.replay.support import (
    Bare,
    Block,
    Tower,
    assert_replayed,
    assert_same_bits,
    finish,
    inputs,
    language_step,
    llama,
    reasons,
    tokens,
    trained,
    with_and_without_checkpoints,
)
from tests.support import DEVICE


def assert_same_sums(script, steps):
    """A second derivative may add its terms in another order."""
    model, results = Tower(Bare, reentrant=None), []
    for replay in (False, True):
        torch.manual_seed(1)
        patched = trained(normswap.patch(copy.deepcopy(model), replay=replay))
        results.append([script(patched, step) for step in range(steps)])
    torch.testing.assert_close(results[1], results[0], rtol=1e-5, atol=1e-7)


def test_a_gradient_penalty(replayed):
    def script(model, step):
        x = inputs().requires_grad_()
        loss = model(x)
        if step >= 1:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return finish(model, loss)

    assert_same_sums(script, steps=3)
    assert replayed


class Stage(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.blocks = nn.ModuleList(Block(i) for i in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.exhaustive
def test_stages_of_blocks(replayed):
    def script(model, step):
        loss = model(inputs(8 + 4 * (step % 2)))
        return finish(model, loss + model(inputs()) if step % 3 == 2 else loss)

    assert_same_bits(Tower(Stage, 2, reentrant=None), script, steps=10)
    assert replayed


class Dropping(Tower):
    def forward(self, x, order):
        x = self.stem(x)
        for index in order:
            x = self.layers[index](x)
        return x.square().mean()


@pytest.mark.exhaustive
def test_layer_drop_two_shapes_and_some_checkpoints(replayed):
    model = Dropping(depth=4)
    model.layers[0].gradient_checkpointing = model.layers[2].gradient_checkpointing = False
    orders = [[0, 1, 2, 3]] * 5 + [[0, 2, 3], [3, 2, 1, 0], [0, 0, 1], [1, 2], [0, 1, 2, 3]] * 3

    def script(model, step):
        loss = model(inputs(12 - 4 * (step % 2)), orders[step])
        if step % 3:
            return finish(model, loss)
        other = model(inputs(), orders[-step])
        loss.backward(retain_graph=True)
        return finish(model, loss + other)

    assert_same_bits(model, script, steps=len(orders))
    assert replayed


@pytest.mark.exhaustive
def test_a_gan_with_toggled_weights(replayed):
    def script(pair, step):
        make, judge = pair["make"], pair["judge"]
        judge.requires_grad_(False)
        loss = judge(inputs() * make(inputs()))
        first = finish(pair, loss)
        judge.requires_grad_(True)
        return first, finish(pair, judge(inputs()) - judge(inputs() * make(inputs()).detach()))

    pair = nn.ModuleDict({"make": Tower(reentrant=None), "judge": Tower()})
    assert_same_bits(pair, script, steps=6)
    assert replayed


@pytest.mark.exhaustive
def test_maml_with_functional_call(replayed):
    def script(model, step):
        weights = dict(model.named_parameters())
        for _ in range(2):
            loss = sum(torch.func.functional_call(model, weights, inputs()) for _ in range(2))
            found = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            weights = {n: w - 0.1 * g for (n, w), g in zip(weights.items(), found, strict=True)}
        return finish(model, torch.func.functional_call(model, weights, inputs()))

    assert_same_sums(script, steps=3)
    assert replayed


def test_an_optimizer_in_the_backward(replayed):
    def update(parameter):
        parameter.data.sub_(parameter.grad, alpha=0.1)
        parameter.grad = None

    def prepare(model):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        return model

    assert_same_bits(Tower(reentrant=True), steps=6, prepare=prepare)
    assert replayed


def test_one_skipped_batch_does_not_stop_replay():
    model = normswap.patch(llama(), replay=True)
    for _ in range(4):
        language_step(model)
    assert set(reasons(model)) == {""}
    model(tokens())
    language_step(model)
    assert set(reasons(model)) == {""}, reasons(model)


@pytest.mark.exhaustive
@with_and_without_checkpoints
def test_a_grad_scaler_that_skips_overflowing_steps(reentrant):
    def script(model, _):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**24)
        optimizer, scales = torch.optim.SGD(model.parameters(), 0.01), []
        for _ in range(12):
            with torch.autocast(DEVICE, torch.float16):
                loss = model(inputs())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        assert scales[3] < scales[2]
        assert len(set(scales)) < len(scales)
        return scales, model.state_dict()

    assert_replayed(assert_same_bits(Tower(reentrant=reentrant), script, steps=1))
