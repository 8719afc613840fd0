import pytest
import torch
from scipy import stats
from torch.utils.checkpoint import checkpoint

from normswap import functional
from tests.support import DEVICE, KINDS, OURS, check, formula, needs_gpu, randn


def mask(shape, p, kernel="triton"):
    ones = torch.ones(shape, device=DEVICE)
    return functional.rms_norm(ones, kernel=kernel, residual=0 * ones, dropout=p)[1] != 0


@pytest.mark.sampled(5)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(40, 96), (3, 40_000)])
@pytest.mark.parametrize("has_residual", [True, False])
def test_forward_and_backward_use_the_same_mask(kind, shape, has_residual):
    x, residual = randn(2, *shape, dtype=torch.bfloat16)
    torch.manual_seed(1)
    keep = mask(shape, 0.25)

    def ours(x, weight, residual):
        torch.manual_seed(1)
        return OURS[kind](x, weight, kernel="triton", residual=residual, dropout=0.25)

    def eager(x, weight, residual):
        total = x * keep * (1 / 0.75) + (0 if residual is None else residual)
        return (
            formula(kind, total, weight)
            if residual is None
            else (formula(kind, total, weight), total)
        )

    inputs = [x, randn(shape[1], dtype=x.dtype), residual if has_residual else None]
    results = check(ours, eager, inputs)
    assert not has_residual or torch.equal(results[1], eager(*inputs)[1])


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_the_mask_is_bernoulli_and_independent(p):
    first, second = mask((400, 500), p), mask((400, 500), p)
    assert stats.binomtest(int(first.sum()), first.numel(), 1 - p).pvalue > 1e-4
    pairs = [(first, second), (first[1:], first[:-1])]
    pairs += [(first[:, lag:], first[:, :-lag]) for lag in (1, 2, 3, 4, 128, 256)]
    for a, b in pairs:
        assert stats.pearsonr(a.flatten().float().cpu(), b.flatten().float().cpu()).pvalue > 1e-4


@pytest.mark.parametrize("kernel", ["triton", "pytorch"])
def test_a_seed_repeats_the_mask_and_the_ends_are_exact(kernel):
    masks = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        masks.append(mask((40, 96), 0.5, kernel))
    assert torch.equal(masks[0], masks[1])
    assert not torch.equal(masks[0], masks[2])
    assert mask((40, 96), 0.0, kernel).all()
    assert not mask((40, 96), 1.0, kernel).any()


def test_no_mask_is_stored():
    x, residual, saved = randn(40, 96).requires_grad_(), randn(40, 96), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        functional.rms_norm(x, kernel="triton", residual=residual, dropout=0.5)
    assert sorted(saved) == [1, x.numel()]


@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "create_graph"])
def test_other_routes_to_the_gradient_see_the_same_mask(how):
    x = randn(5, 8, 96).transpose(0, 1).requires_grad_()

    def function(x):
        return functional.layer_norm(x, kernel="triton", dropout=0.5).sin().sum()

    torch.manual_seed(1)
    (expected,) = torch.autograd.grad(function(x), x)
    torch.manual_seed(1)
    if how == "create_graph":
        (x.grad,) = torch.autograd.grad(function(x), x, create_graph=True)
    else:
        checkpoint(function, x, use_reentrant=how == "reentrant").backward()
    torch.testing.assert_close(x.grad, expected)


@needs_gpu
def test_each_graph_replay_draws_a_new_mask():
    mask((40, 96), 0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = mask((40, 96), 0.5)
    graph.replay()
    first = captured.clone()
    graph.replay()
    assert 0.4 < (first != captured).float().mean() < 0.6
