import concurrent.futures
import copy
import inspect
import io
import logging
import pickle
import threading
import types
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import normswap
from tests.models import assert_same_step, backends, batch, build, pair, step
from tests.support import DEVICE, python, randn, randomize


class Configurable(nn.Module):
    power = 2

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(32))
        self.config = types.SimpleNamespace(eps=1e-5)
        self.axes = [-1]

    def scale(self):
        return self.gain + getattr(self, "offset", 0.0)

    def forward(self, x):
        return (
            x
            * torch.rsqrt(x.pow(self.power).mean(self.axes, keepdim=True) + self.config.eps)
            * self.scale()
        )


class Unbiased(nn.Module):
    def forward(self, x):
        return x / x.std(-1, keepdim=True)


def names(entries):
    return [entry.name for entry in entries]


def test_other_models_classes_and_random_state_are_untouched():
    model, other = pair("llama")
    norm_class = type(other.model.norm)
    members, rng = dict(vars(norm_class)), torch.get_rng_state()
    assert normswap.patch(model) is model
    assert type(other.model.norm) is norm_class
    assert dict(vars(norm_class)) == members
    assert torch.equal(torch.get_rng_state(), rng)
    assert not normswap.report(other).swapped


def test_a_swapped_norm_keeps_its_name_signature_and_ancestry():
    model, stock = pair("llama")
    norm, original = normswap.patch(model).model.norm, stock.model.norm
    assert isinstance(norm, normswap.FusedRMSNorm)
    assert isinstance(norm, type(original))
    assert not isinstance(norm, (nn.RMSNorm, nn.LayerNorm, normswap.FusedLayerNorm))
    assert type(norm).__name__ == type(original).__name__
    assert inspect.signature(norm.forward) == inspect.signature(original.forward)
    assert isinstance(normswap.patch(nn.LayerNorm(8)), normswap.FusedLayerNorm)
    assert torch.equal(type(norm)(8)(x := torch.randn(2, 8)), type(original)(8)(x))


def test_optimizers_hooks_and_shared_norms_keep_working():
    stock = randomize(nn.Sequential(norm := nn.LayerNorm(32), nn.Linear(32, 32), norm)).to(DEVICE)
    model, x, seen = copy.deepcopy(stock), randn(4, 32), []
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, stock)]
    model[0].register_forward_hook(lambda module, args, y: seen.append(y))
    normswap.patch(model, kernel="triton")
    assert not seen
    for m, optimizer in zip((model, stock), optimizers, strict=True):
        m(x).sin().sum().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert len(seen) == 2


def saved_and_loaded(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_copy_is_patched_and_independent(clone):
    model, stock = pair("llama")
    step(normswap.patch(model, kernel="triton"), inputs := batch("llama"), autocast=True)
    twin = clone(model)
    normswap.unpatch(model).model.norm.weight.data.zero_()
    assert_same_step(twin, stock, inputs)
    assert backends(twin) == {"triton"}
    assert len(normswap.report(twin).fused) == 2


def test_a_pickle_is_patched_in_a_new_process(tmp_path):
    torch.save(normswap.patch(nn.TransformerEncoderLayer(8, 2)), tmp_path / "model.pt")
    code = "import sys, torch; m = torch.load(sys.argv[1], weights_only=False); import normswap"
    output = python(
        "-c", f"{code}; print(normswap.report(m).summary)", tmp_path / "model.pt"
    ).stdout
    assert "norms: 2 taken, 0 left; residual adds: 2 taken" in output


def test_save_pretrained_writes_the_stock_files(tmp_path):
    model, stock = pair("bert")
    normswap.patch(model).save_pretrained(tmp_path / "ours")
    stock.save_pretrained(tmp_path / "stock")
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "ours" / file.name).read_bytes() == file.read_bytes()


def test_initialising_again_is_as_stock():
    model, stock = pair("gemma2")
    for m in (normswap.patch(model), stock):
        m._init_weights(m.model.norm)
    assert torch.equal(model.model.norm.weight, stock.model.norm.weight)


CHANGES = {
    "an attribute of a config": lambda m: setattr(m.config, "eps", 0.5),
    "a list": lambda m: m.axes.insert(0, 0),
    "a new attribute": lambda m: setattr(m, "offset", 1.0),
    "a class attribute": lambda m: setattr(m, "power", 4),
    "a method": lambda m: setattr(m, "scale", lambda: 2.0),
    "a new parameter": lambda m: setattr(m, "gain", nn.Parameter(2 * m.gain)),
    "a dtype": lambda m: m.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_take_effect(change):
    stock = randomize(Configurable()).to(DEVICE)
    norm, x = normswap.patch(copy.deepcopy(stock), kernel="triton"), randn(4, 32)
    norm(x)
    for module in (norm, stock):
        CHANGES[change](module)
    torch.testing.assert_close(norm(x), stock(x))


def test_a_new_eps_still_runs_on_triton():
    norm, x = normswap.patch(nn.LayerNorm(32, device=DEVICE), kernel="triton"), randn(4, 32)
    norm(x)
    norm.eps = 0.5
    torch.testing.assert_close(norm(x), nn.functional.layer_norm(x, (32,), eps=0.5))
    assert backends(norm) == {"triton"}


def test_a_forward_replaced_on_the_class_takes_effect(monkeypatch):
    norm, x = normswap.patch(Configurable().to(DEVICE), kernel="triton"), randn(4, 32)
    monkeypatch.setattr(Configurable, "forward", lambda self, x: -x)
    assert torch.equal(norm(x), -x)


def test_a_parametrized_norm():
    def make():
        return parametrize.register_parametrization(
            nn.LayerNorm(32, device=DEVICE), "weight", nn.Softplus()
        )

    norm, stock, x = make(), make(), randn(4, 32)
    cls = type(norm)
    torch.testing.assert_close(normswap.patch(norm, kernel="triton")(x), stock(x))
    assert "parametrisation" in normswap.report(norm).swapped[0].reason
    assert type(normswap.unpatch(norm)) is cls
    parametrize.remove_parametrizations(normswap.patch(norm, kernel="triton"), "weight")
    torch.testing.assert_close(norm(x), stock(x))
    assert isinstance(norm, normswap.FusedLayerNorm) and backends(norm) == {"triton"}


def test_weights_that_are_empty_until_gathered():
    model, stock = pair("qwen3")
    values = [(p, p.data) for p in model.parameters()]
    for parameter, _ in values:
        parameter.data = parameter.new_empty(0)
    normswap.patch(model, kernel="triton", strict=True)
    for parameter, data in values:
        parameter.data = data
    assert_same_step(model, stock, batch("qwen3"))
    assert backends(model) == {"triton"}


def test_inference_mode_first_and_training_after():
    model, stock = pair("llama")
    with torch.inference_mode():
        normswap.patch(model, kernel="triton")(**batch("llama"))
    assert_same_step(model, stock, batch("llama"))


@pytest.mark.parametrize("x", [torch.ones(2, 7), torch.ones(2, 32).long()])
def test_bad_input_raises_the_originals_error(x):
    with pytest.raises(RuntimeError) as stock:
        nn.LayerNorm(32, device=DEVICE)(x.to(DEVICE))
    with pytest.raises(RuntimeError) as ours:
        normswap.patch(nn.LayerNorm(32, device=DEVICE), kernel="triton")(x.to(DEVICE))
    assert str(ours.value) == str(stock.value)


def test_the_last_patch_wins_and_exclusions_add_up():
    model = normswap.patch(build("qwen3"), kernel="triton", exclude="q_norm")
    normswap.patch(model, kernel="pytorch", fuse=False, exclude=["model.layers.1"])
    model(**batch("qwen3"))
    report = normswap.report(model)
    layer = [
        f"model.layers.0.{n}"
        for n in ("self_attn.k_norm", "input_layernorm", "post_attention_layernorm")
    ]
    assert names(report.swapped) == [*layer, "model.norm"]
    assert {entry.reason for entry in report.skipped} == {
        "excluded by 'q_norm'",
        "excluded by 'model.layers.1'",
    }
    assert (backends(model), report.fused) == ({"pytorch"}, [])
    assert not normswap.report(normswap.patch(normswap.unpatch(model))).skipped


def test_exclude_takes_classes_and_globs_and_ignores_wrappers():
    model = build("qwen3")
    model.model.layers[0] = torch.compile(model.model.layers[0])
    attention = type(model.model.layers[1].self_attn)
    normswap.patch(model, exclude=[attention, "layers.0.*_layernorm"], strict=True)
    assert len(normswap.report(model).swapped) == 3
    with pytest.warns(UserWarning, match="'typo' matches no module"):
        normswap.patch(model, exclude="typo")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"strict": True}, ValueError, "1: its formula"),
        ({"kernel": "cuda"}, ValueError, "kernel must be"),
        ({"exclude": [3]}, TypeError, "exclude holds"),
    ],
)
def test_a_failed_patch_changes_nothing(options, error, message):
    model = nn.Sequential(nn.LayerNorm(8), Unbiased())
    before = [(type(m), dict(vars(m))) for m in model.modules()]
    with pytest.raises(error, match=message):
        normswap.patch(model, **{"exclude": "nothing", **options})
    assert [(type(m), vars(m)) for m in model.modules()] == before


def test_a_model_without_norms_warns_or_raises():
    model = nn.Sequential(
        nn.Linear(4, 4), nn.BatchNorm1d(4), nn.InstanceNorm1d(4), nn.Dropout(), nn.GELU()
    )
    with pytest.warns(UserWarning, match="no norm was swapped"):
        normswap.patch(model)
    assert "out of scope: 1 BatchNorm1d, 1 InstanceNorm1d" in str(normswap.report(model))
    with pytest.raises(ValueError, match="no norm was swapped"):
        normswap.patch(model, strict=True)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        normswap.patch("gpt2")


def test_an_instances_own_forward_is_reported():
    model = nn.Sequential(nn.LayerNorm(8), nn.LayerNorm(8))
    model[0].forward = lambda x: x
    (entry,) = normswap.report(normswap.patch(model)).skipped
    assert (entry.name, "`forward` of its own" in entry.reason) == ("0", True)


def test_the_report_groups_layers_and_says_what_ran(caplog):
    with caplog.at_level(logging.INFO, "normswap"):
        model = normswap.patch(build("llama", device="cpu"))
    assert caplog.messages == [
        "normswap: norms: 5 taken, 0 left; residual adds: 2 taken, 0 left; "
        "rotary embeddings: 2 taken, 0 left; gated activations: 2 taken, 0 left"
    ]
    assert backends(model) == {None}
    model(torch.ones(1, 3, dtype=torch.long))
    lines = [" ".join(line.split()) for line in str(normswap.report(model)).splitlines()]
    assert len(lines) == 8 and lines[-1].startswith("in eval mode: (the model);")
    assert lines[0].startswith("normswap: norms: 0 taken, 5 left; residual adds: 0 taken, 2 left")
    assert lines[3] == (
        "model.layers.*.post_attention_layernorm 2 LlamaRMSNorm add + RMSNorm pytorch "
        "the input is on cpu, not on a CUDA device"
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_and_lazy_neighbours_are_left_alone():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.GELU()))
    model = normswap.patch(nn.Sequential(nn.LazyLinear(8), scripted, nn.LayerNorm(8)))
    assert names(normswap.report(model).swapped) == ["2"]
    assert normswap.unpatch(model)(torch.ones(2, 3)).shape == (2, 8)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("container", [nn.ModuleList, lambda blocks: nn.Sequential(*blocks)])
@pytest.mark.parametrize("script", [torch.jit.script, lambda m: torch.jit.trace(m, torch.ones(8))])
def test_a_container_of_scripted_blocks_is_left_alone(container, script):
    blocks = container([script(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8))) for _ in range(2)])
    model = normswap.patch(nn.ModuleDict({"blocks": blocks, "norm": nn.LayerNorm(8)}))
    assert names(normswap.report(model).swapped) == ["norm"]


def test_threads_that_make_their_first_calls_together():
    model, stock = pair("qwen3", rms_norm_eps=3e-5, num_hidden_layers=1)
    normswap.patch(model, kernel="triton")
    inputs, barrier, filters = batch("qwen3"), threading.Barrier(6), list(warnings.filters)

    def loss(module):
        with torch.autocast(DEVICE, torch.bfloat16):
            return module(**inputs).loss

    def first_call(_):
        barrier.wait()
        return loss(model)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        losses = list(pool.map(first_call, range(6)))
    assert warnings.filters == filters
    torch.testing.assert_close(losses, [loss(stock)] * 6, rtol=1e-2, atol=0)
    assert backends(model) == {"triton"}
