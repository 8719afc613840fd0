import copy
import functools
import importlib.util
import sys
import traceback

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import normswap
from tests.models import assert_same_step, batch, pair, step
from tests.support import DEVICE, randn, randomize

WIDTH = 16
TEMPLATE = """\
import torch
from torch import nn

class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones({width}))

    def forward(self, x):
        h = x.to(torch.float64, copy=True)
        return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-3) * self.weight).to(x.dtype)

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.other, self.last, self.flag = Norm(), Norm(), Norm(), True

    def forward(self, a, b):
{body}
"""


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    """Writes a block with the given body to a file. Returns a patched one and a stock one."""
    folder, made = tmp_path_factory.mktemp("blocks"), []

    def make(body, edit=None):
        path = folder / f"block{len(made)}.py"
        made.append(path.stem)
        lines = "\n".join(" " * 8 + line for line in body.split("; "))
        path.write_text(TEMPLATE.format(width=WIDTH, body=lines))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(
            sys.modules.setdefault(path.stem, importlib.util.module_from_spec(spec))
        )
        stock = randomize(sys.modules[path.stem].Block()).to(DEVICE, torch.float64)
        if edit:
            edit(path, stock)
        return normswap.patch(copy.deepcopy(stock), kernel="triton"), stock

    yield make
    for name in made:
        del sys.modules[name]


def run(module, a, b, wrap=lambda f, *t: f(*t)):
    module.zero_grad()
    leaves = [t.detach().requires_grad_() for t in (a, b)]
    out = wrap(module, *[t * 1 for t in leaves])
    out.sin().sum().backward()
    return [out, *[t.grad for t in (*leaves, *module.parameters())]]


def operands():
    return list(randn(2, 3, 5, WIDTH).double())


def assert_same(patched, stock, inputs=None, tolerance=1e-10, **options):
    inputs = inputs or operands()
    results = [run(module, *inputs, **options) for module in (patched, stock)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def count_adds(module, *inputs):
    module(*inputs)
    with (
        torch.no_grad(),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        module(*inputs)
    return sum(event.name == "aten::add" for event in profile.events())


PRE_NORM = "h = a + b; r = h; h = self.norm(h); return r * h"


@pytest.mark.parametrize(
    "body",
    [
        PRE_NORM,
        "return self.norm(a + b)",
        "try:;     return self.norm(a + b); finally:;     pass",
        "h = a + b; return h * torch.tanh(self.norm(h))",
        "h = a + b; c = b.tanh().mT; return self.norm(h) * c.mT",
        "h = a + b; return torch.tanh(self.norm(h)) * h.to(a.dtype) * h.shape[0]",
        "h = a + b; if self.flag:;     h = self.norm(h); else:;     h = self.other(h); return h",
        "if self.flag:;     h = a + b; else:;     h = a; return self.norm(h)",
        "for _ in range(2):;     h = a + b;     a = self.norm(h) * h; return a",
    ],
)
def test_the_add_runs_inside_the_norm(block, body):
    patched, stock = block(body)
    for flag in (False, True):
        patched.flag = stock.flag = flag
        assert_same(patched, stock)
    assert "norm" in [entry.name for entry in normswap.report(patched).fused]
    assert count_adds(patched, *operands()) == 0


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("a += b; return self.norm(a)", "in place"),
        ("try:;     h = a + b;     return self.norm(h); finally:;     pass", "try"),
        ("locals(); return self.norm(a + b)", "locals"),
        ("global unused; return self.norm(a + b)", "global"),
        (
            "h = a + b; y = self.norm(h); h.register_hook(lambda g: 2 * g); return y * h",
            "passes on",
        ),
        ("h = a + b; r = h; y = self.norm(h); self.kept = r; return y", "stores"),
        ("h = a + b; y = self.norm(h); return h if self.flag else y", "returns"),
        ("h = a + b; y = self.norm(h); return torch.mul(y, h)", "passes on"),
        ("f = lambda: h; h = a + b; y = self.norm(h); return y * f()", "inner function"),
        ("h = a + b; y = self.norm(h); h += y; return h", "in place"),
        (
            "h = a; for _ in range(2):;     self.kept = h;     h = a + b;     a = self.norm(h); return a",
            "stores",
        ),
    ],
)
def test_an_unsafe_block_stays_as_it_is_and_says_why(block, body, reason):
    patched, stock = block(body)
    assert_same(patched, stock)
    report = normswap.report(patched)
    assert type(patched) is type(stock)
    assert not report.fused
    assert reason in report.unfused[0].reason
    assert reason in str(report)


def opaque(function):
    holder = [function]
    return functools.wraps(function)(lambda *args: holder[0](*args))


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda path, m: path.write_text(path.read_text().replace("r * h", "r - h")), "differs"),
        (lambda path, m: path.unlink(), "not available"),
        (lambda path, m: setattr(type(m), "forward", opaque(type(m).forward)), "decorator"),
        (
            lambda path, m: setattr(m, "forward", functools.partial(type(m).forward, m)),
            "of its own",
        ),
    ],
)
def test_a_forward_that_cannot_be_trusted_is_not_rewritten(block, edit, reason):
    patched, stock = block(PRE_NORM, edit)
    assert_same(patched, stock)
    assert reason in normswap.report(patched).unfused[0].reason


def test_decorators_are_rebuilt_and_a_replaced_forward_wins(block):
    def doubled(function):
        return functools.wraps(function)(lambda *args: 2 * function(*args))

    patched, stock = block(
        PRE_NORM, lambda _, m: setattr(type(m), "forward", doubled(type(m).forward))
    )
    assert_same(patched, stock)
    assert count_adds(patched, *operands()) == 0
    type(stock).forward = lambda self, a, b: a - b
    assert_same(patched, stock)


@pytest.mark.parametrize("kind", ["forward", "pre", "backward", "global"])
def test_hooks_on_the_norm_see_what_they_saw(block, kind):
    inputs, seen = operands(), {}
    for module in block(PRE_NORM):
        register = {
            "forward": module.norm.register_forward_hook,
            "pre": module.norm.register_forward_pre_hook,
            "backward": module.norm.register_full_backward_hook,
            "global": nn.modules.module.register_module_forward_hook,
        }[kind]
        with register(lambda _, *values, module=module: seen.setdefault(module, []).append(values)):
            run(module, *inputs)
    torch.testing.assert_close(*seen.values())


def test_a_traceback_names_the_same_file_and_line(block):
    places = []
    for module in block(PRE_NORM):
        for shapes in ((3, 4), (5, 5)):
            with pytest.raises(RuntimeError) as error:
                module(*[randn(2, width) for width in shapes])
            frames = traceback.extract_tb(error.tb)
            places.append(
                [(f.filename, f.lineno, f.name) for f in frames if "/blocks0/" in f.filename][-1:]
            )
    assert all(places)
    assert places[:2] == places[2:]


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    "body",
    [
        "y = self.norm(a); a += y * b; return a * a",
        "y = self.norm(a); [a][0].mul_(2); return a * y * b",
        "r = a; y = self.norm(a); if not self.flag:;     r[0] = 0; return a * y * b",
    ],
)
def test_changing_the_norms_input_afterwards_keeps_training(block, body, reentrant):
    def wrap(module, a, b):
        if reentrant is None:
            return module(a, b)
        return checkpoint(lambda a, b: module(a * 1, b), a, b, use_reentrant=reentrant)

    patched, stock = block(body)
    for flag in (True, True, False):
        patched.flag = stock.flag = flag
        assert_same(patched, stock, wrap=wrap)


names = st.sampled_from("abh")
norms = st.sampled_from(["self.norm", "self.other"])
simple = st.one_of(
    st.builds("{} = {} + {}".format, names, names, names),
    st.builds("{0} = {1} + {2}; {3} = {4}({0})".format, names, names, names, names, norms),
    st.builds(
        "{0} = {1} + {2}; {3} = {0}; {0} = {4}({0})".format, names, names, names, names, norms
    ),
    st.builds("{} = {}".format, names, names),
    st.builds("{} = {}({})".format, names, norms, names),
    st.builds("{} = {}({} + {})".format, names, norms, names, names),
    st.builds("{} = {} + {}[0]".format, st.just("h"), names, st.just("b.expand_as(a + h)")),
    st.builds("{} = {}.float()".format, names, names),
    st.builds("{} += 0.5".format, names),
    st.builds("{}.register_hook(lambda g: 2 * g)".format, names),
)


def nested(header, body):
    return "; ".join([header, *["    " + line for line in "; ".join(body).split("; ")]])


headers = st.sampled_from(
    ["if self.flag:", "if not self.flag:", "if h is not a:", "for _ in range(2):"]
)
compound = st.builds(nested, headers, st.lists(simple, min_size=1, max_size=2))


@pytest.mark.exhaustive
@settings(max_examples=80)
@given(
    statements=st.lists(st.one_of(simple, simple, compound), min_size=2, max_size=6),
    second=st.sampled_from(["same", "broadcast", "float32", "transposed"]),
)
def test_generated_blocks_compute_what_they_did(block, statements, second):
    torch.manual_seed(0)
    # The end is always a site, and shows that the generated part has not spoilt the rewrite.
    last = "t = 0.1 * (a - h).double() + 0.2 * (a * h).double().tanh(); return self.last(t) - 0.2 * b + 0.3 * h"
    patched, stock = block("; ".join(["h = a * 0.5", *statements, last]))
    a, b = operands()
    b = {"same": b, "broadcast": b[:1], "float32": b.float(), "transposed": b.mT.contiguous().mT}[
        second
    ]
    assert_same(patched, stock, [a, b], tolerance=2e-4)
    assert ("last", "triton") in [(e.name, e.backend) for e in normswap.report(patched).fused]


def test_our_own_layers_take_the_add_too(block):
    patched, stock = block(
        PRE_NORM,
        lambda _, m: setattr(m, "norm", normswap.FusedRMSNorm(WIDTH, kernel="triton").to(DEVICE)),
    )
    assert_same(patched, stock)
    assert count_adds(patched, *operands()) == 0


@pytest.mark.parametrize(
    ("family", "count"),
    {
        "llama": 2,
        "mistral": 2,
        "qwen3": 2,
        "gemma2": 2,
        "gpt2": 2,
        "bert": 4,
        "vit": 2,
        "bart": 11,
        "whisper": 6,
    }.items(),
)
def test_real_blocks_are_fused(family, count):
    model = normswap.patch(pair(family)[0], kernel="triton")
    inputs = batch(family)
    fused = count_adds(lambda: model(**inputs))
    report = normswap.report(model)
    normswap.patch(model, kernel="triton", fuse=False)
    # A rotation of q and k has two adds, and so has a GELU that is spelled out.
    kinds = [entry.computes for entry in report.sites]
    assert count_adds(lambda: model(**inputs)) - fused == count + 2 * (
        kinds.count("rotary embedding") + kinds.count("activation")
    )
    assert len(report.fused) == count


def test_gpt2_with_cross_attention():
    model, stock = pair("gpt2", add_cross_attention=True)
    normswap.patch(model, kernel="triton")
    assert_same_step(model, stock, {**batch("gpt2"), "encoder_hidden_states": randn(2, 5, 64)})
    assert len(normswap.report(model).fused) == 4


@pytest.mark.sampled(3)
@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_gradient_checkpointing_changes_nothing(family, reentrant, autocast):
    model, inputs, results = (
        normswap.patch(pair(family)[0], kernel="triton").train(),
        batch(family),
        [],
    )
    calls, linear = [], [m for m in model.modules() if isinstance(m, nn.Linear)][2]
    linear.register_forward_pre_hook(lambda *_: calls.append(None))
    for _ in range(2):
        torch.manual_seed(1)
        results.append(step(model, inputs, autocast))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(*results, rtol=0, atol=1e-3 if autocast else 1e-6)
    assert len(calls) == 1 + 2


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_hidden_states_and_their_gradients_are_as_stock(family):
    inputs, results = batch(family), []
    model, stock = pair(family)
    for m in (normswap.patch(model, kernel="triton"), stock):
        out = m(**inputs, output_hidden_states=True)
        results.append([out.hidden_states, torch.autograd.grad(out.loss, out.hidden_states)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_generate_gives_the_same_scores(family, cache):
    model, stock = pair(family)
    ids = batch(family)["input_ids"]
    options = {"max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    outputs = [
        m.generate(ids, **options).logits for m in (normswap.patch(model, kernel="triton"), stock)
    ]
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-5)
