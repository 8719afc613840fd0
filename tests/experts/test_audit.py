"""Code of transformers or PEFT that was replaced, or that computes something else, is run."""

import contextlib
import functools
import inspect
import textwrap
import warnings

import pytest
import torch
import torch.nn.functional as F
from peft.tuners.lora import layer as lora
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from transformers.integrations import moe

import normswap
from normswap.experts import interface, peft, recognize
from normswap.experts.audit import Audit
from normswap.replay.guards import Guards
from tests.experts.support import (
    GPT_OSS,
    Mixture,
    assert_same_bits,
    experts_class,
    inputs,
    outcomes,
    patched,
    results,
    with_lora,
)

LORA = "LoRA on experts"
TABLE = moe.ALL_EXPERTS_FUNCTIONS


@pytest.fixture(autouse=True)
def new_classes():
    """A patched class remembers its `forward`, which some of these tests replace."""
    yield
    experts_class.cache_clear()


def assert_runs_the_library(ours, stock, computes, reason):
    given = inputs(stock)
    torch.testing.assert_close(results(ours, given), results(stock, given), rtol=1e-4, atol=1e-4)
    found = outcomes(ours, computes)
    assert found and all(reason in outcome for outcome in found), found


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def skipping_calls(function):
    """It changes nothing for now, as an observer that starts to quantise later."""
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


REPLACEABLE = {
    "_grouped_linear": lambda _: moe,
    "_grouped_mm": lambda _: moe,
    "_can_use_grouped_mm": lambda _: moe,
    "grouped_mm": lambda _: F,
    "get_interface": lambda _: TABLE,
    "forward": lambda model: type(model.experts),
}


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("name", REPLACEABLE)
def test_a_replaced_function_of_transformers(name, is_late, monkeypatch):
    stock = Mixture()
    if is_late:
        (ours := patched(stock))(*inputs(stock))
    holder = REPLACEABLE[name](stock)
    replace = skipping_calls if name in ("_can_use_grouped_mm", "get_interface") else doubled
    monkeypatch.setattr(holder, name, replace(getattr(holder, name)))
    assert_runs_the_library(ours if is_late else patched(stock), stock, "experts", f"`{name}`")


DISGUISES = {
    "wraps": skipping_calls,
    "partial": lambda f: functools.update_wrapper(functools.partial(f), f),
    "cache": lambda f: functools.lru_cache(maxsize=0)(skipping_calls(f)),
    "autocast": lambda f: torch.autocast("cpu", enabled=False)(f),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_wrapper_that_changes_nothing_yet_is_run_until_it_is_removed(disguise, monkeypatch):
    ours = patched(stock := Mixture())
    with monkeypatch.context() as context:
        context.setattr(moe, "_grouped_linear", DISGUISES[disguise](moe._grouped_linear))
        assert_runs_the_library(ours, stock, "experts", "`_grouped_linear` has been replaced")
    assert_runs_the_library(ours, stock, "experts", "triton")


def test_a_function_that_is_replaced_before_the_recomputation_raises_nothing(monkeypatch):
    ours = patched(stock := with_lora(Mixture()))
    given = inputs(stock)

    def call(model, *given):
        y = checkpoint(model, *given, use_reentrant=False)
        monkeypatch.setattr(moe, "_grouped_linear", skipping_calls(moe._grouped_linear))
        monkeypatch.setattr(
            lora.ParamWrapper, "get_param", skipping_calls(lora.ParamWrapper.get_param)
        )
        return y

    due = results(ours, given)
    assert_same_bits(results(ours, given, call), due)


def edit(monkeypatch, function, old, new):
    """Gives a function the code that a later release might have."""
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source
    source = "from __future__ import annotations\n" + source.replace(old, new)
    scope, code = {}, compile(source, function.__code__.co_filename, "exec")
    exec(code, function.__globals__, scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)


WEIGHTS = "top_k_weights.reshape(-1)"
BACKEND = moe.grouped_mm_experts_forward
LATER = {
    "a scale": (BACKEND, WEIGHTS, f"{WEIGHTS} * 1.001"),
    "a far clamp": (BACKEND, WEIGHTS, f"{WEIGHTS}.clamp(max=100)"),
    "a detach": (BACKEND, WEIGHTS, f"({WEIGHTS} + {WEIGHTS}.detach()) / 2"),
    "no gradients": (BACKEND, WEIGHTS, f"{WEIGHTS} * (1 if torch.is_grad_enabled() else 2)"),
    "a bias": (moe._grouped_linear, "out.add_(bias)", "out.sub_(bias)"),
    "rounding": (moe._grouped_mm, "input.to(weight.dtype)", "input.bfloat16().to(weight.dtype)"),
}


@pytest.mark.parametrize("change", LATER)
def test_another_formula_in_transformers(change, monkeypatch):
    edit(monkeypatch, *LATER[change])
    stock = Mixture(**GPT_OSS)
    assert_runs_the_library(patched(stock), stock, "experts", "another formula")


@pytest.mark.parametrize("holder", ["self", "self.config", "moe"])
def test_a_new_setting_counts_once_it_is_on(holder, monkeypatch):
    read = "SCALE" if holder == "moe" else f"getattr({holder}, 'SCALE', 1)"
    monkeypatch.setattr(moe, "SCALE", 1, raising=False)
    edit(monkeypatch, BACKEND, WEIGHTS, f"{WEIGHTS} * {read}")
    ours = patched(stock := Mixture())
    assert_runs_the_library(ours, stock, "experts", "triton")
    for experts in (ours.experts, stock.experts):
        {"self": experts, "self.config": experts.config, "moe": moe}[holder].SCALE = 2
    assert_runs_the_library(ours, stock, "experts", "another formula")


def test_a_new_parameter_is_not_skipped_while_it_is_one(monkeypatch):
    edit(monkeypatch, BACKEND, WEIGHTS, f"{WEIGHTS} * self.gain")
    stock = Mixture()
    stock.experts.gain = torch.nn.Parameter(stock.experts.down_proj.new_ones(()))
    assert_runs_the_library(patched(stock), stock, "experts", "reads a tensor")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("has_bias", "self.has_bias", "False"),
        ("has_gate", "self.has_gate", "True"),
        ("down_proj", "self.down_proj", "self.out_proj"),
        ("_apply_post_expert_norm", "self._apply_post_expert_norm", "self.post_norm"),
    ],
)
def test_an_attribute_that_this_version_lacks(name, old, new, monkeypatch):
    stock = Mixture()
    experts = stock.experts
    if name == "down_proj":
        experts.out_proj = experts.down_proj
    if "norm" in name:
        experts.has_post_expert_norm, experts.post_norm = True, lambda rows, _: rows.tanh()
    delattr(type(experts) if "norm" in name else experts, name)
    if old in inspect.getsource(BACKEND):
        edit(monkeypatch, BACKEND, old, new)
    ours = patched(stock)
    assert normswap.report(ours).sites
    assert_runs_the_library(ours, stock, "experts", f"no attribute `{name}`")


PEFTS = [
    (lora.ParamWrapper, "forward"),
    (lora.ParamWrapper, "get_delta_weight"),
    (lora.ParamWrapper, "_activate_lora"),
    (lora.ParamWrapper, "get_base_layer"),
    (lora._LoraParameterProxy, "forward"),
    (getattr(lora, "_LoraFactorsProxy", lora._LoraParameterProxy), "forward"),
]


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(("cls", "name"), PEFTS)
def test_a_replaced_function_of_peft(cls, name, is_late, monkeypatch):
    stock = with_lora(Mixture())
    if is_late:
        (ours := patched(stock))(*inputs(stock))
    replace = doubled if name == "forward" else skipping_calls
    monkeypatch.setattr(cls, name, replace(getattr(cls, name)))
    assert_runs_the_library(ours if is_late else patched(stock), stock, LORA, f"`{name}`")


def test_a_method_that_is_replaced_on_one_wrapper():
    ours = patched(stock := with_lora(Mixture()))
    ours(*inputs(stock))
    for model in (ours, stock):
        model.experts._activate_lora = lambda _: torch.enable_grad()
    given = inputs(stock)
    torch.testing.assert_close(ours(*given), stock(*given), rtol=1e-4, atol=1e-4)
    assert any("`_activate_lora` has been replaced" in o for o in outcomes(ours, LORA))


@pytest.mark.parametrize("setting", ["self.boost", "self.use_rslora['default']"])
def test_another_formula_in_peft_counts_once_it_is_on(setting, monkeypatch):
    edit(
        monkeypatch, lora.ParamWrapper.forward, "return result", f"return result * (1 + {setting})"
    )
    stock = with_lora(Mixture(), ["experts.down_proj"])
    stock.experts.boost = False
    assert_runs_the_library(ours := patched(stock), stock, LORA, "triton")
    for model in (ours, stock):
        model.experts.boost = model.experts.use_rslora["default"] = True
    assert_runs_the_library(ours, stock, LORA, "another formula")


@pytest.mark.parametrize(("holder", "name"), [(moe, "_grouped_linear"), PEFTS[1]])
def test_replay_notices_a_replaced_function_that_the_fused_call_skips(holder, name, monkeypatch):
    model = patched(with_lora(Mixture()))
    model(*(given := inputs(model)))
    with (guards := Guards(model.experts, True, lambda: None)).following():
        model.experts(*given)
    assert guards.effect is None and guards.hold()
    monkeypatch.setattr(holder, name, skipping_calls(getattr(holder, name)))
    assert not guards.hold()


def test_a_first_call_under_a_transform_leaves_no_verdict(monkeypatch):
    for library in (interface, peft):
        monkeypatch.setattr(library, "_audits", [])
    ours = patched(stock := with_lora(Mixture()))
    with torch.autograd.forward_ad.dual_level():
        ours(*inputs(stock))
    assert not interface._audits and not peft._audits
    assert_runs_the_library(ours, stock, LORA, "triton")


@contextlib.contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


SETTINGS = {
    "cached": parametrize.cached,
    "no hooks": lambda: torch.autograd.graph.disable_saved_tensors_hooks("no hooks"),
    "inference": torch.inference_mode,
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True),
    "medium": lambda: setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
    "default dtype": lambda: setting(
        torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_no_setting_of_the_first_call_changes_the_verdict(name, monkeypatch):
    for library in (interface, peft):
        monkeypatch.setattr(library, "_audits", [])
    monkeypatch.setattr(recognize, "_formulas", [])
    model = patched(with_lora(Mixture(count=512, width=8, inner=8), r=1))
    given = inputs(model, tokens=2)
    with SETTINGS[name]():
        model(*given)
    assert {entry.reason for entry in normswap.report(model).sites} == {""}


def test_saved_tensor_hooks_stay_disabled_after_the_check(monkeypatch):
    monkeypatch.setattr(interface, "_audits", [])
    with SETTINGS["no hooks"]():
        patched(stock := Mixture())(*inputs(stock))
        with pytest.raises(RuntimeError, match="no hooks"), torch.autograd.graph.save_on_cpu():
            pass


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_parametrisation_is_evaluated_once(is_replaced, is_cached, monkeypatch):
    if is_replaced:
        monkeypatch.setattr(moe, "_grouped_linear", skipping_calls(moe._grouped_linear))
    monkeypatch.setattr(interface, "_audits", [])
    model, calls = Mixture(), []
    parametrize.register_parametrization(model.experts, "down_proj", identity := nn.Identity())
    identity.register_forward_hook(lambda *_: calls.append(None))
    normswap.patch(model, kernel="triton")
    with parametrize.cached() if is_cached else contextlib.nullcontext():
        model(*inputs(model))
    assert len(calls) == 1
    assert (outcomes(model) == {"triton"}) == (is_cached and not is_replaced)


@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_the_check_runs_once_and_leaves_no_trace(precision, monkeypatch, request):
    before = torch.get_float32_matmul_precision()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision(before))
    torch.set_float32_matmul_precision(precision)
    models = [patched(with_lora(Mixture(**GPT_OSS))) for _ in range(2)]
    given, checks, start = inputs(models[0]), [], Audit.__init__
    monkeypatch.setattr(Audit, "__init__", lambda *a: checks.append(start(*a)))
    for library in (interface, peft):
        monkeypatch.setattr(library, "_audits", [])
    state, saved = torch.get_rng_state(), [[], []]
    for model, packed in zip(models, saved, strict=True):
        hooks = torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: None)
        with hooks, warnings.catch_warnings(), torch.autocast("cpu"):
            warnings.simplefilter("error", UserWarning)
            model(*given)
        assert len(checks) == 3 and outcomes(model, LORA) == {"triton"}
    assert len(saved[0]) == len(saved[1]) and state.equal(torch.get_rng_state())
