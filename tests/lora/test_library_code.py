"""A LoRA layer is fused only while PEFT's and PyTorch's code compute what we do."""

import copy
import functools
import inspect
import textwrap

import pytest
import torch
from torch import nn

import normswap
from tests.lora.layers import (
    BF16,
    FP32,
    adapted,
    an_input,
    assert_is_peft,
    assert_same_bits,
    layer_of,
    no_norms,
    pair,
    peft,
    reason,
    run,
)
from tests.support import python

pytestmark = no_norms
Linear = peft.tuners.lora.Linear
SUM = "result = result + lora_B(lora_A(dropout(x))) * scaling"


def edited(old, new):
    """PEFT's `forward` as a later release might have it: with its names, and in its module."""
    source = textwrap.dedent(inspect.getsource(Linear.forward))
    assert old in source
    exec(source.replace(old, new), Linear.forward.__globals__, found := {})
    return functools.update_wrapper(found["forward"], Linear.forward, updated=())


OTHER_FORMULAS = {
    "another scale": SUM + " * 1.0001",
    "a scaled base": SUM.replace("result + ", "0.9 * result + "),
    "an activation": SUM.replace("lora_A(dropout(x))", "lora_A(dropout(x)).tanh()"),
    "a clamp that rarely bites": SUM.replace("dropout(x)", "dropout(x.clamp(max=50))"),
    "no dropout": SUM.replace("dropout(x)", "x"),
    "dropout after A": SUM.replace("lora_A(dropout(x))", "dropout(lora_A(x))"),
    "a detached input": SUM.replace("dropout(x)", "dropout(x.detach())"),
    "a rounded input": SUM.replace("dropout(x)", "dropout(x.half().to(x.dtype))"),
    "a branch on the size": SUM + " * (2 if x.numel() > 100 else 1)",
    "a branch on the rank": SUM + " * (2 if x.ndim == 3 else 1)",
    "a branch on the dtype": SUM + " * (2 if result.dtype == torch.bfloat16 else 1)",
    "a bounded scale": SUM.replace("* scaling", "* min(scaling, 2.0)"),
    "a branch on the scale": SUM + " * (2 if scaling == 4 else 1)",
    "a constant scale": SUM.replace("* scaling", "* 1.5"),
    "no autocast": f"with torch.autocast(x.device.type, enabled=False): {SUM}",
    "the weight's norm": SUM + " / lora_B.weight.norm()",
    "the dropout's class": SUM + " * (2 if isinstance(dropout, nn.Dropout) else 1)",
    "the base layer's type": SUM + " * (2 if type(self.base_layer) is nn.Linear else 1)",
    "a counter": SUM + "; self.calls = getattr(self, 'calls', 0) + 1",
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", OTHER_FORMULAS)
def test_another_formula_under_the_same_names_runs(name, when, monkeypatch):
    forward, x = edited(SUM, OTHER_FORMULAS[name]), an_input()
    if when == "before":
        monkeypatch.setattr(Linear, "forward", forward)
    model, stock = pair(lora_dropout=0.3, lora_alpha=16)
    if when == "after":
        run(model, x, BF16)
        monkeypatch.setattr(Linear.forward, "__code__", forward.__code__)
    assert_same_bits(run(model, x, BF16), run(stock, x, BF16))
    assert reason(model)


@pytest.mark.parametrize(
    ("flag", "owner"),
    [("self", layer_of), ("lora_A", lambda model: layer_of(model).lora_A["default"])],
)
def test_a_new_flag_is_fused_until_it_is_set(flag, owner, monkeypatch):
    new = f"{SUM} * (2 if getattr({flag}, 'doubles', False) else 1)"
    monkeypatch.setattr(Linear, "forward", edited(SUM, new))
    (model, stock), x = pair(), an_input()
    assert_is_peft(model, stock, x, BF16)
    owner(model).doubles = owner(stock).doubles = True
    assert_same_bits(run(model, x, BF16), run(stock, x, BF16))
    assert "does not compute" in reason(model)


@pytest.mark.parametrize(
    "factor", ["len(self.lora_A)", "len(self.scaling.keys())", "(1 + ('other' in self.lora_B))"]
)
def test_a_formula_that_looks_at_an_inactive_adapter_runs(factor, monkeypatch):
    monkeypatch.setattr(Linear, "forward", edited(SUM, f"{SUM} * {factor}"))
    (model, stock), x = pair(), an_input()
    for each in (model, stock):
        each.add_adapter("other", copy.deepcopy(each.peft_config["default"]))
    with torch.no_grad():
        assert_same_bits(model(x), stock(x))
    assert "other adapters" in reason(model)


def test_another_formula_for_disabled_adapters_runs(monkeypatch):
    old = "self.unmerge()\n        result = "
    monkeypatch.setattr(Linear, "forward", edited(old, old + "2 * "))
    (model, stock), x = pair(), an_input()
    with model.disable_adapter(), stock.disable_adapter():
        assert_same_bits(model(x), stock(x))


def test_the_same_formula_in_other_words_is_fused(monkeypatch):
    new = "result = scaling * lora_B(lora_A(dropout(x))) + result"
    monkeypatch.setattr(Linear, "forward", edited(SUM, new))
    assert_is_peft(*pair(lora_dropout=0.3), an_input(), BF16)


def test_a_new_scale_is_not_recognised_anew(monkeypatch):
    (model, stock), x = pair(), an_input()
    run(model, x, BF16)
    monkeypatch.delattr("normswap.lora.recognize.AdapterFormula._record")
    for each in (model, stock):
        layer_of(each).set_scale("default", 0.3)
    assert_is_peft(model, stock, x, BF16)


def test_a_renamed_attribute_raises_nothing(monkeypatch):
    monkeypatch.setattr(Linear, "forward", edited("self.lora_variant", "self.variants"))
    stock, x = adapted(), an_input()
    layer_of(stock).variants = vars(layer_of(stock)).pop("lora_variant")
    expected = run(stock, x, BF16)
    assert_same_bits(run(normswap.patch(stock, kernel="triton"), x, BF16), expected)
    assert "lora_variant" in reason(stock)


@pytest.mark.parametrize(
    ("owner", "name", "other"),
    [
        (nn.functional, "dropout", nn.functional.alpha_dropout),
        (nn.Identity, "forward", lambda self, x: 2 * x),
        (nn.functional, "linear", functools.partial(lambda x, w, b: 2 * x @ w.T)),
    ],
)
def test_another_of_pytorchs_functions_or_an_object_in_its_place(owner, name, other, monkeypatch):
    (model, stock), x = pair(FP32, lora_dropout=0.3 * (name == "dropout")), an_input(FP32)
    monkeypatch.setattr(owner, name, other)
    assert_same_bits(run(model, x), run(stock, x))
    assert "replaced" in reason(model)


@pytest.mark.parametrize("name", ["__call__", "_call_impl"])
def test_a_replaced_module_call_runs(name, monkeypatch):
    (model, stock), x, original = pair(FP32), an_input(FP32), getattr(nn.Module, name)
    run(model, x)
    monkeypatch.setattr(nn.Module, name, lambda *args: 2 * original(*args))
    assert_same_bits(run(model, x), run(stock, x))


PROGRAM = """
import functools, torch
from torch import nn

originals = [(o, n, getattr(o, n)) for o in (nn.Linear, nn.Dropout) for n in ["forward"]]
originals += [(nn.functional, n, getattr(nn.functional, n)) for n in ("linear", "dropout")]
def replace(owner, name, original):
    setattr(owner, name, functools.wraps(original)(lambda *args: 3 * original(*args)))
for each in originals:
    replace(*each)

from tests.lora.layers import *
(model, stock), x = pair(FP32, lora_dropout=0.3), an_input(FP32)
run(model, x)
for each in originals:
    for owner, name, original in originals:
        setattr(owner, name, original)
    assert_is_peft(model, stock, x)
    replace(*each)
    assert_same_bits(run(model, x), run(stock, x))
    print(reason(model))
"""


@pytest.mark.exhaustive
def test_functions_that_were_replaced_before_the_import():
    lines = python("-W", "ignore", "-c", PROGRAM).stdout.splitlines()
    assert [line.split("`")[1] for line in lines] == [
        "Linear.forward",
        "Dropout.forward",
        "linear",
        "dropout",
    ]


@pytest.mark.exhaustive
def test_a_module_call_that_was_replaced_before_the_import():
    program = """
import functools, torch
call = torch.nn.Module._call_impl
torch.nn.Module._call_impl = functools.wraps(call)(lambda *args: 2 * call(*args))
from tests.lora.layers import *
(model, stock), x = pair(FP32), an_input(FP32)
assert_same_bits(run(model, x), run(stock, x))
print(reason(model))
"""
    assert python("-W", "ignore", "-c", program).stdout.strip()
