"""LoRA layers read their input without the trip through fp32, wherever that changes no bit."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normswap
from tests.folders import offline  # noqa: F401
from tests.integrations.neighbours import folder, inputs, load, on_triton  # noqa: F401
from tests.models import gradients, step
from tests.support import DEVICE, randn

peft = pytest.importorskip("peft")
pytestmark = [
    pytest.mark.usefixtures("offline"),
    pytest.mark.filterwarnings("ignore:normswap. no norm was swapped"),
]

WIDTH = 24


def with_lora(model, targets, **options):
    """PEFT keeps the adapters of a bf16 model in fp32."""
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).train()


def adapted(**options):
    torch.manual_seed(0)
    linear = nn.Linear(WIDTH, 16, device=DEVICE, dtype=torch.bfloat16)
    return with_lora(nn.Sequential(linear), ["0"], **options)


def run(model, autocast=torch.bfloat16, call=lambda model, x: model(x)):
    """The output and the gradients, and whether the input was cast to fp32."""
    torch.manual_seed(2)
    x, widened = randn(5, WIDTH, dtype=torch.bfloat16).requires_grad_(), []

    class Casts(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.Tensor.to and args[0] is x and result.dtype is torch.float32:
                widened.append(result)
            return result

    model.zero_grad()
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None), Casts():
        y = call(model, x)
    y.backward(randn(*y.shape, dtype=y.dtype))
    return {"y": y, "x": x.grad, **gradients(model)}, bool(widened)


def assert_same_bits(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


def reason(model):
    (entry,) = normswap.report(model).sites
    return entry.reason


@pytest.mark.parametrize(
    "call",
    [lambda model, x: model(x), lambda model, x: checkpoint(model, x, use_reentrant=False)],
    ids=["plain", "checkpointed"],
)
def test_the_cast_goes_and_every_bit_stays(call):
    model = normswap.patch(adapted())
    (ours, widened), (stock, stock_widened) = run(model, call=call), run(adapted(), call=call)
    assert_same_bits(ours, stock)
    assert (widened, stock_widened, reason(model)) == (False, True, "")


def test_the_adapter_saves_the_input_itself_and_no_copy():
    def copies(model):
        x, saved = randn(5, WIDTH, dtype=torch.bfloat16).requires_grad_(), []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda _: None)
        with torch.autocast(DEVICE, torch.bfloat16), hooks:
            model(x)
        return [t.data_ptr() != x.data_ptr() for t in saved if t.shape == x.shape]

    assert (copies(normswap.patch(adapted())), copies(adapted())) == ([False], [True])


def with_second_adapter(model):
    torch.manual_seed(3)
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "second"])


def with_hook(model):
    adapter = model.base_model.model[0].lora_A["default"]
    adapter.register_forward_pre_hook(lambda _, args: args[0] * 1.001)


@pytest.mark.parametrize(
    ("options", "change", "autocast", "why"),
    [
        ({}, None, None, "autocast is off"),
        ({}, None, torch.float16, "another dtype"),
        ({"lora_dropout": 0.5}, None, torch.bfloat16, "dropout"),
        ({"use_dora": True}, None, torch.bfloat16, "variant"),
        ({}, with_second_adapter, torch.bfloat16, "several adapters"),
        ({}, with_hook, torch.bfloat16, "hook"),
    ],
    ids=["no autocast", "fp16", "dropout", "DoRA", "two adapters", "a hook"],
)
def test_the_cast_stays_where_it_matters(options, change, autocast, why):
    model, stock = normswap.patch(adapted(**options)), adapted(**options)
    for each in (model, stock) if change else ():
        change(each)
    ours, widened = run(model, autocast)
    assert_same_bits(ours, run(stock, autocast)[0])
    assert widened
    assert why in reason(model)


def with_rate_zero(model):
    """As TRL's trainers turn dropout off."""
    model.base_model.model[0].lora_dropout["default"].p = 0
    return model


@pytest.mark.parametrize("turn_off", [nn.Module.eval, with_rate_zero])
def test_dropout_that_is_off_needs_no_cast(turn_off):
    model, stock = normswap.patch(adapted(lora_dropout=0.5)), adapted(lora_dropout=0.5)
    ours, widened = run(turn_off(model))
    assert_same_bits(ours, run(turn_off(stock))[0])
    assert not widened


def test_on_the_meta_device():
    model = normswap.patch(adapted()).to("meta")
    assert model(torch.empty(5, WIDTH, dtype=torch.bfloat16, device="meta")).shape == (5, 16)
    assert "autocast is off" in reason(model)


@pytest.mark.parametrize("options", [{"fuse": False}, {"exclude": "0"}])
def test_the_cast_can_be_kept(options):
    assert run(normswap.patch(adapted(), **options))[1]


def saved_bytes(model):
    """What the graph of one forward pass holds, apart from the parameters."""
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(**inputs()).loss
    seen, waiting, held = set(), [loss.grad_fn], {}
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            for name in dir(node):
                if name.startswith("_raw_saved_"):
                    handles = getattr(node, name)
                    for handle in handles if isinstance(handles, tuple) else [handles]:
                        if isinstance(data := handle.data, torch.Tensor):
                            held[data.untyped_storage().data_ptr()] = (
                                data.untyped_storage().nbytes()
                            )
    return sum(held.values())


def test_a_language_model_with_recompute_pickled_and_unpatched(folder):  # noqa: F811
    def fresh():
        return with_lora(load(folder, dtype=torch.bfloat16).to(DEVICE), "all-linear")

    keeping = normswap.patch(fresh(), kernel="triton", strict=True)
    model = normswap.patch(fresh(), kernel="triton", strict=True, recompute=True)
    expected = step(keeping, inputs(), autocast=True)
    assert saved_bytes(model) < saved_bytes(keeping)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_same_bits(step(each, inputs(), autocast=True), expected)
        assert on_triton(each) == {
            "recompute": 2,
            "norm": 5,
            "add": 1,
            "rotary embedding": 1,
            "gated activation": 1,
        }
        casts = [e.reason for e in normswap.report(each).sites if "LoRA" in e.computes]
        assert casts == [""] * 7

    normswap.unpatch(model)
    assert b"normswap" not in pickle.dumps(model)
    assert_same_bits(step(model, inputs(), autocast=True), step(fresh(), inputs(), autocast=True))


def test_lora_with_recompute_matches_stock(folder):  # noqa: F811
    model, stock = [with_lora(load(folder).to(DEVICE), "all-linear") for _ in range(2)]
    normswap.patch(model, kernel="triton", strict=True, recompute=True)
    torch.testing.assert_close(step(model, inputs()), step(stock, inputs()), rtol=1e-4, atol=1e-5)
    assert on_triton(model)["gated activation"] == 1
