import copy

import onnxruntime
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import normswap
from normswap import Quant, functional
from normswap.compat.paddle import fused_rms_norm
from tests.models import assert_same_step, batch, build, gradients, pair, step
from tests.support import DEVICE, needs_gpu, randn, randomize


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3", "bert"])
def test_a_whole_model_compiles_to_one_graph_for_every_length(family):
    counts = []
    model, stock = pair(family, use_cache=False)
    step(normswap.patch(model, kernel="triton", recompute=True), batch(family), autocast=True)
    counter = CompileCounterWithBackend("aot_eager")
    model.compile(fullgraph=True, dynamic=True, backend=counter)
    for length in (8, 11, 5):
        assert_same_step(model, stock, batch(family, length=length))
        counts.append(counter.frame_count)
    assert len(set(counts)) == 1
    report = normswap.report(model)
    assert {entry.reason[:13] for entry in (*report.swapped, *report.sites)} == {"torch.compile"}
    assert (
        sum(entry.computes not in ("recompute", "unpad", "replay") for entry in report.sites)
        == {"qwen3": 4, "bert": 0}[family]
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["wan", "vae"])
def test_a_diffusion_model_compiles_to_one_graph(family, tmp_path):
    pytest.importorskip("diffusers")
    from tests.integrations import diffusion

    model, stock = [diffusion.load(family, diffusion.save(family, tmp_path)) for _ in range(2)]
    normswap.patch(model, kernel="triton", recompute=True).compile(fullgraph=True, backend="eager")
    results = []
    for each in (model, stock):
        (y := each(**diffusion.batch(family)).sample).square().sum().backward()
        results.append((y, gradients(each)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    sites = [e for e in normswap.report(model).sites if e.computes != "rotary embedding"]
    assert {entry.reason[:13] for entry in sites} == {"torch.compile"}


def test_identical_blocks_share_one_graph_which_is_stocks():
    graphs = {"patched": [], "stock": []}
    model, stock = pair("qwen3", use_cache=False)
    normswap.patch(model, kernel="triton", recompute=True)
    for found, each in zip(graphs.values(), (model, stock), strict=True):

        def note(module, inputs, found=found):
            found.append([str(n.target) for n in module.graph.nodes if n.op.startswith("call")])
            return module.forward

        for block in each.model.layers:
            block.compile(fullgraph=True, dynamic=True, backend=note)
    for length in (8, 11):
        assert_same_step(model, stock, batch("qwen3", length=length))
    assert len(graphs["stock"]) == 1
    assert graphs["patched"] == graphs["stock"]


@needs_gpu
def test_inductors_cuda_graphs():
    model, stock = pair("qwen3", use_cache=False)
    counters.clear()
    normswap.patch(model, kernel="triton").compile(fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert_same_step(model, stock, batch("qwen3"))
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_graph_break_inside_a_norm():
    class Broken(nn.RMSNorm):
        def forward(self, x):
            if torch.compiler.is_compiling():
                self.interrupt()
            return super().forward(x)

        interrupt = staticmethod(torch._dynamo.graph_break)

    stock, x = nn.Sequential(Broken(16), nn.Linear(16, 16)).to(DEVICE), randn(3, 16)
    model = normswap.patch(copy.deepcopy(stock), kernel="triton")
    assert normswap.report(model).swapped
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x), stock(x))


def test_compiling_a_checkpointed_block():
    stock = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, device=DEVICE)
    block, x = (
        normswap.patch(copy.deepcopy(stock), kernel="triton"),
        randn(3, 5, 16).requires_grad_(),
    )
    compiled = torch.compile(
        lambda x: checkpoint(block, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(
        *[torch.autograd.grad(f(x), x, x.detach()) for f in (compiled, stock)]
    )


class Upcasting(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype)


class Naming(nn.RMSNorm):
    def forward(self, x):
        return super(Naming, self).forward(x)  # noqa: UP008


class Derived(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm(16)

    def forward(self, x):
        return self.norm(x) * (nn.Module in type(self.norm).__mro__)


@pytest.mark.parametrize("norm", [Upcasting, Naming])
def test_classes_that_call_super_compile(norm):
    stock, x = randomize(Derived(norm)).to(DEVICE), randn(3, 16)
    model = normswap.patch(copy.deepcopy(stock), kernel="triton")
    assert type(model.norm) is not norm
    model.compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(model(x), stock(x))


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = normswap.FusedLayerNorm(16, kernel="triton")
        self.rms = normswap.FusedRMSNorm(16, bias=True, kernel="triton")
        self.swish = normswap.SwishLayerNorm(16, kernel="triton")
        self.group = normswap.FusedGroupNorm(1, 5, kernel="triton")

    def forward(self, x):
        y, total = self.rms(self.layer(x), residual=self.group(x))
        return functional.rms_norm(self.swish(y) + total, axis=1, kernel="triton")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dynamic", [False, True])
def test_layers_and_functions_compile_without_a_break(dynamic):
    module, x = randomize(Everything()).to(DEVICE), randn(3, 5, 16).requires_grad_()

    def function(x):
        y = fused_rms_norm(module(x), module.rms.weight, None, 1e-5, 2, residual=x)[0]
        y = functional.rms_norm(y, quant=Quant(torch.int8, 0.05, fake=True), kernel="triton")
        return y + functional.logit_(0.9 * x.sigmoid(), 1e-3) + functional.normal(x.detach(), 0.0)

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    results = [(y := f(x), torch.autograd.grad(y, x, x.detach())) for f in (compiled, function)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, stock = pair("llama", use_cache=False)
    first, second = [batch("llama")["input_ids"] for _ in range(2)]
    normswap.patch(model, kernel="triton", recompute=True)
    exported = torch.export.export(model, (first,), strict=strict)
    torch.testing.assert_close(exported.module()(second).logits, stock(second).logits)


@pytest.mark.exhaustive
@pytest.mark.parametrize("runtime", ["onnxruntime", "tract"])
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_onnx(runtime, dynamo, tmp_path):
    tract = pytest.importorskip("tract") if runtime == "tract" else None
    parts = [Everything(), nn.Linear(16, 64), build("llama").model.norm, nn.LayerNorm(64)]
    model = normswap.patch(randomize(nn.Sequential(*parts)).to(DEVICE).eval(), kernel="triton")
    example, x = randn(2, 3, 5, 16)
    path = str(tmp_path / "model.onnx")
    torch.onnx.export(
        model,
        (example,),
        path,
        dynamo=dynamo,
        input_names=["x"],
        external_data=False,
        verbose=False,
    )
    if tract:
        y = (
            tract.onnx()
            .load(path)
            .into_model()
            .into_runnable()
            .run([x.cpu().numpy()])[0]
            .to_numpy()
        )
    else:
        y = onnxruntime.InferenceSession(path).run(None, {"x": x.cpu().numpy()})[0]
    torch.testing.assert_close(torch.tensor(y), model(x).cpu(), rtol=1e-4, atol=1e-5)


def test_per_sample_gradients_and_double_backward_of_a_patched_model():
    model, stock = pair("vit", attn_implementation="eager")
    pixels, results = batch("vit")["pixel_values"].requires_grad_(), []
    for m in (normswap.patch(model, kernel="triton"), stock):

        def loss(parameters, image, m=m):
            return torch.func.functional_call(m, parameters, (image[None],)).logits.square().sum()

        per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(
            dict(m.named_parameters()), pixels
        )
        (dx,) = torch.autograd.grad(m(pixels).logits.sum(), pixels, create_graph=True)
        results.append((per_sample, torch.autograd.grad(dx.square().sum(), m.vit.layernorm.weight)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
