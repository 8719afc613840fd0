import pytest
import torch
from scipy import stats

from normswap.functional import logit_, normal, normal_
from tests.support import DEVICE, DTYPES, assert_accurate, needs_gpu, randn

both_kernels = pytest.mark.parametrize("kernel", ["triton", "pytorch"])


def draw(count=50_000, dtype=torch.float32, **options):
    return normal_(
        torch.empty(count, dtype=dtype, device=DEVICE), **{"kernel": "triton", **options}
    )


def assert_standard_normal(sample):
    assert stats.kstest(sample.flatten().double().cpu(), "norm").pvalue > 1e-4


def assert_independent(a, b):
    for power in (1, 2):
        assert stats.pearsonr(a.cpu() ** power, b.cpu() ** power).pvalue > 1e-4


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_normal_has_the_asked_distribution(dtype):
    assert_standard_normal((draw(dtype=dtype, mean=0.5, std=3.0).double() - 0.5) / 3)


def test_draws_are_independent_of_each_other_and_of_torch():
    first, second, theirs = draw(), draw(), torch.randn(50_000, device=DEVICE)
    for lag in (1, 2, 3, 4, 512, 2048):
        assert_independent(first[lag:], first[:-lag])
    assert_independent(first, second)
    assert_independent(second, theirs)


@both_kernels
@pytest.mark.parametrize("tensors", ["both", "mean", "std"])
def test_tensors_and_floats_broadcast(tensors, kernel):
    mean = 2.0 if tensors == "std" else 5 * randn(*((100, 1) if tensors == "both" else (100, 200)))
    std = 3.0 if tensors == "mean" else randn(*((200,) if tensors == "both" else (100, 200))).exp()
    sample = normal(mean, std, kernel=kernel)
    assert sample.shape == (100, 200)
    assert_standard_normal((sample - mean) / std)


def test_a_generator_is_honoured_and_advanced():
    generator = torch.Generator(DEVICE).manual_seed(3)
    first, second = draw(99, generator=generator), draw(99, generator=generator)
    untouched = torch.rand(3, device=DEVICE)
    assert torch.equal(draw(99, generator=generator.manual_seed(3)), first)
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    assert torch.equal(torch.rand(3, device=DEVICE), untouched)


def test_manual_seed_repeats_the_draws():
    first = draw(99)
    torch.manual_seed(0)
    assert torch.equal(draw(99), first)


@both_kernels
def test_normal_fills_exactly_a_strided_view(kernel):
    base = torch.zeros(60, 50, 30, device=DEVICE)
    view = base[1::2, :, 3:20].permute(2, 0, 1)
    assert normal_(view, kernel=kernel) is view
    assert_standard_normal(view)
    assert base.count_nonzero() == view.numel()


@needs_gpu
def test_each_graph_replay_draws_again():
    draw()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = draw()
    graph.replay()
    first = captured.clone()
    graph.replay()
    assert_independent(first, captured)


@both_kernels
@pytest.mark.parametrize("function", [normal_, logit_])
def test_writes_follow_autograds_rules(function, kernel):
    with pytest.raises(RuntimeError, match="leaf"):
        function(randn(5).requires_grad_(), kernel=kernel)
    with pytest.raises(RuntimeError, match="more than one element"):
        function(randn(1).expand(5), kernel=kernel)
    saved = randn(5).sigmoid()
    product = randn(5).requires_grad_() * saved
    function(saved, kernel=kernel)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        product.sum().backward()
    assert function(randn(0, 4), kernel=kernel).shape == (0, 4)


@both_kernels
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("eps", [None, 1e-2])
def test_logit_on_a_strided_view(dtype, eps, kernel):
    base = (0.001 + 0.99 * torch.rand(40, 130, device=DEVICE)).to(dtype)
    before, view = base.clone(), base[:, 1::2].t()
    exact = view.double().clamp(eps or 0, 1 - (eps or 0))
    eager = view.to(torch.promote_types(dtype, torch.float32)).logit(eps).to(dtype)
    assert logit_(view, eps, kernel=kernel) is view
    assert_accurate(view, eager, (exact / (1 - exact)).log())
    assert torch.equal(base[:, ::2], before[:, ::2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("eps", [None, 0.0, 0.1, 0.75])
def test_logit_of_special_values_follows_torch(dtype, eps):
    x = torch.tensor([0, 1, -1, 2, 1e-40, 0.5, torch.nan, torch.inf, -torch.inf], device=DEVICE).to(
        dtype
    )
    expected = x.double().logit(eps).to(dtype)
    torch.testing.assert_close(logit_(x, eps, kernel="triton"), expected, equal_nan=True)


@pytest.mark.parametrize("eps", [None, 0.2])
def test_logit_has_torchs_gradient(eps):
    x = torch.rand(50, device=DEVICE, requires_grad=True)
    ours = torch.autograd.grad(logit_(x * 1, eps, kernel="triton").sum(), x)
    torch.testing.assert_close(ours, torch.autograd.grad((x * 1).logit_(eps).sum(), x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: normal_(randn(3), std=-1.0), ValueError, "std"),
        (lambda: normal(randn(3), -1.0), ValueError, "std"),
        (lambda: normal(0.0, -torch.ones(3)), ValueError, "std"),
        (lambda: normal(0.0, 1.0), TypeError, "tensor"),
        (lambda: normal_(randn(3).long()), TypeError, "x must be float"),
        (lambda: logit_(0.5), TypeError, "x must be a tensor"),
        (lambda: logit_(randn(3).long()), TypeError, "x must be float"),
        (lambda: logit_(randn(3), kernel="cuda"), ValueError, "kernel"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
