import pytest
import torch
from torch.autograd import forward_ad

from normswap import functional
from tests.support import DEVICE, KINDS, OURS, check, check_norm, formula, randn

BF16, FP32 = torch.bfloat16, torch.float32


def both(kind):
    return (lambda *t: OURS[kind](*t, kernel="triton")), (lambda *t: formula(kind, *t))


@pytest.mark.parametrize("kind", KINDS)
def test_the_incoming_gradient_is_not_overwritten(kind):
    ours, eager = both(kind)
    dy = randn(40, 64)
    before = dy.clone()
    check(
        lambda x, w: ours(x, w) + x, lambda x, w: eager(x, w) + x, [randn(40, 64), randn(64)], [dy]
    )
    assert torch.equal(dy, before)


@pytest.mark.parametrize("strides", [(0, 0), (0, 1), (1, 0), (1, 40)])
def test_a_gradient_with_any_strides(strides):
    dy = randn(40 * 64).as_strided((40, 64), strides)
    check_norm("layer", randn(40, 64), *randn(2, 64), cotangents=[dy])


def test_a_gradient_that_is_a_zero_tensor_without_memory():
    x = randn(4, 64).requires_grad_()
    functional.rms_norm(x, kernel="triton").sgn().sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize("trained", range(3))
def test_only_one_input_needs_a_gradient(trained):
    tensors = [randn(40, 64), *randn(2, 64)]

    def only(function):
        return lambda t: function(
            *[t if i == trained else o.to(t.dtype) for i, o in enumerate(tensors)]
        )

    check(*map(only, both("layer")), [tensors[trained]])


def test_a_frozen_weight_costs_no_reduction():
    y = functional.rms_norm(randn(5, 64).requires_grad_(), randn(64), kernel="triton")
    y.backward(torch.ones_like(y))
    assert [len(e.value.launch.runs) for e in y.grad_fn.plan.backwards.entries.values()] == [1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("used", ["y", "residual_out", "both"])
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (BF16, FP32)])
def test_gradients_flow_through_both_results_of_a_residual(kind, used, dtypes):
    x, residual = [randn(40, 96, dtype=dtype) for dtype in dtypes]
    dy, dresidual_out = randn(2, 40, 96, dtype=dtypes[1])

    def eager(x, weight, bias, residual):
        total = x + residual
        if total.dtype == torch.float64:
            # The contract normalises the rounded sum.
            total = total + (total.to(dtypes[1]) - total).detach()
        return formula(kind, total, weight, bias), total

    results = check(
        lambda x, w, b, r: OURS[kind](x, w, b, kernel="triton", residual=r),
        eager,
        [x, *randn(2, 96, dtype=dtypes[1]), residual],
        [None if used == "residual_out" else dy, None if used == "y" else dresidual_out],
    )
    assert torch.equal(results[1], x + residual)


def test_two_normalised_axes_give_a_gradient_of_their_shape():
    assert check_norm("layer", randn(2, 3, 4, 5), *randn(2, 4, 5))[2].shape == (4, 5)


def test_a_weight_with_exact_zeros():
    check_norm("rms", randn(40, 64), randn(64).relu())


def test_the_weight_gradient_of_many_bf16_rows_is_summed_in_fp32():
    x = randn(100_000, 8, dtype=BF16) + 1
    check_norm("rms", x, randn(8, dtype=BF16), cotangents=[torch.ones_like(x)])


def test_backward_twice_with_retain_graph():
    x, dy = randn(40, 64).requires_grad_(), randn(40, 64)
    y = functional.layer_norm(x, *randn(2, 64), kernel="triton")
    first, second = [torch.autograd.grad(y, x, dy, retain_graph=True)[0] for _ in range(2)]
    assert torch.equal(first, second)


def test_saved_tensors_may_come_back_in_another_layout():
    def ours(*tensors):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.cpu().contiguous(), lambda t: t.to(DEVICE)
        ):
            return functional.rms_norm(*tensors, kernel="triton")

    check(ours, both("rms")[1], [randn(6, 5, 64).transpose(0, 1), randn(64)])


TRANSFORMS = {
    "grad": lambda f, x, w: torch.func.grad(lambda x: f(x, w).sin().sum())(x),
    "vmap": lambda f, x, w: torch.vmap(
        torch.func.grad(lambda w, x: f(x, w).sin().sum()), (None, 0)
    )(w, x),
    "jvp": lambda f, x, w: torch.func.jvp(f, (x, w), (x.cos(), w.cos()))[1],
    "batched backward": lambda f, x, w: torch.autograd.functional.jacobian(
        f, (x, w), vectorize=True
    ),
    "hessian": lambda f, x, w: torch.autograd.functional.hvp(
        lambda *t: f(*t).sin().sum(), (x, w), (x, w)
    )[1],
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_higher_order_autograd(kind, name):
    x, weight = randn(3, 8).double(), randn(8).double()
    torch.testing.assert_close(*[TRANSFORMS[name](f, x, weight) for f in both(kind)])


def test_forward_mode_with_dual_tensors():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(*randn(2, 3, 8))
        torch.testing.assert_close(*[forward_ad.unpack_dual(f(x)).tangent for f in both("rms")])
