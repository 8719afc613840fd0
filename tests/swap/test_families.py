import copy
import importlib.util
import re

import pytest
import torch
import transformers
from torch import nn

import normswap
from tests.models import FAMILIES, assert_same_step, backends, batch, build, pair, step
from tests.support import DEVICE, InFloat64, check_module, python, randn

every_family = pytest.mark.parametrize("family", FAMILIES)


def named_like_norms(model):
    return [name for name, module in model.named_modules() if "Norm" in type(module).__name__]


@pytest.mark.sampled(3)
@every_family
@pytest.mark.parametrize("fuse", [False, True])
def test_every_norm_runs_on_triton_and_the_step_matches(family, fuse):
    model, stock = pair(family)
    normswap.patch(model, kernel="triton", fuse=fuse, strict=True)
    assert_same_step(model, stock, batch(family))
    assert [entry.name for entry in normswap.report(model).swapped] == named_like_norms(stock)
    assert backends(model) == {"triton"}


@pytest.mark.sampled(7)
@every_family
@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_in_bf16_the_step_is_as_close_to_float64_as_stocks(family, precision):
    dtype = torch.bfloat16 if precision == "bf16-true" else torch.float32
    stock, inputs = build(family).to(dtype), batch(family, dtype)
    model = normswap.patch(copy.deepcopy(stock), kernel="triton")
    exact_model = copy.deepcopy(stock).double()
    with InFloat64():
        exact = step(
            exact_model, {k: t.double() if t.is_floating_point() else t for k, t in inputs.items()}
        )

    def error(candidate):
        results = step(candidate, inputs, autocast=precision == "bf16-mixed")
        return torch.cat([(results[k] - exact[k]).flatten() for k in exact if k != "loss"]).norm()

    assert error(model) <= 2 * error(stock)
    assert backends(model) == {"triton"}


@every_family
def test_the_pytorch_path_is_bit_equal(family):
    model, stock = pair(family)
    normswap.patch(model, kernel="pytorch" if DEVICE == "cuda" else "auto")
    inputs = batch(family)
    assert torch.equal(model(**inputs).logits, stock(**inputs).logits)
    assert backends(model) == {"pytorch"}


@pytest.mark.sampled(7)
@every_family
def test_the_state_dict_is_unchanged_and_unpatch_is_exact(family):
    model = build(family)

    def picture():
        return [(type(m), list(vars(m)), list(m._forward_pre_hooks)) for m in model.modules()]

    before, tensors, text = picture(), model.state_dict(keep_vars=True), repr(model)
    step(normswap.patch(model, kernel="triton"), batch(family), autocast=True)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(tensors)
    assert all(after[key] is tensors[key] for key in tensors)
    assert repr(model) == text
    assert normswap.unpatch(model) is model
    assert [(cls, hooks) for cls, _, hooks in picture()] == [
        (cls, hooks) for cls, _, hooks in before
    ]
    assert not [name for _, names, _ in picture() for name in names if "normswap" in name]


@pytest.mark.sampled(5)
@pytest.mark.parametrize("family", ["llama", "gemma2", "olmo2", "t5", "cohere", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_swapped_norm_follows_its_original_for_each_pair_of_dtypes(
    family, dtype, weight_dtype, autocast
):
    model = build(family)
    stock = model.get_submodule(named_like_norms(model)[-1]).to(weight_dtype)
    norm, x = normswap.patch(copy.deepcopy(stock), kernel="triton"), randn(3, 20, 64, dtype=dtype)
    try:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            stock(x)
    except RuntimeError as error:
        with pytest.raises(RuntimeError, match=re.escape(str(error))):
            check_module(norm, stock, x, autocast=autocast)
    else:
        check_module(norm, stock, x, autocast=autocast)
        assert backends(norm) == {"triton"}


class OffsetInWeightDtype(nn.LayerNorm):
    def forward(self, x):
        return nn.functional.layer_norm(x, self.normalized_shape, self.weight + 1, None, self.eps)


@pytest.mark.parametrize("where", ["fp32", "bf16", "before the weight"])
def test_rounding_happens_where_the_original_rounds(where):
    stock = {
        "fp32": lambda: build("gemma2").model.norm,
        "bf16": lambda: OffsetInWeightDtype(64, bias=False),
        "before the weight": lambda: build("llama").model.norm,
    }[where]().to(DEVICE, torch.bfloat16)
    if where != "before the weight":
        nn.init.constant_(stock.weight, 1e-3)
    norm, x = (
        normswap.patch(copy.deepcopy(stock), kernel="triton"),
        randn(200, 64, dtype=torch.bfloat16),
    )
    # Rounding elsewhere changes over a tenth of the elements; summation order changes next to none.
    assert (norm(x) != stock(x)).float().mean() < 0.005


def test_torchs_own_transformer():
    stock = nn.Transformer(32, 2, 1, 1, 48, dropout=0.0, batch_first=True, device=DEVICE)
    model = normswap.patch(copy.deepcopy(stock), kernel="triton", strict=True)
    source, target = randn(2, 2, 5, 32)
    torch.testing.assert_close(model(source, target), stock(source, target))
    assert len(normswap.report(model).swapped) == 7
    assert backends(model) == {"triton"}


TIMM = """
import copy, importlib.util, sys, torch, normswap
from unittest import mock
from tests.models import backends
from tests.support import python, DEVICE, randn

if importlib.util.find_spec("torchvision") is None:
    # PyPI's does not load beside a torch for CPUs, and timm's models do not call it.
    for name in ("", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional"):
        sys.modules["torchvision" + name] = mock.MagicMock(__spec__=None)
sys.path.append(sys.argv[1])
import timm

for name, options in [("vit_tiny_patch16_224", {"img_size": 32}), ("convnext_atto", {})]:
    stock, x = timm.create_model(name, **options).to(DEVICE).eval(), randn(1, 3, 32, 32)
    model = normswap.patch(copy.deepcopy(stock), kernel="triton", strict=True)
    torch.testing.assert_close(model(x), stock(x), rtol=1e-4, atol=1e-4)
    norms = sum(isinstance(m, torch.nn.LayerNorm) for m in stock.modules())
    print(len(normswap.report(model).swapped) == norms > 0, *backends(model))
"""
HAS_TIMM = importlib.util.find_spec("timm") is not None


@pytest.mark.exhaustive
@(lambda test: test if HAS_TIMM else pytest.mark.hub(test))
def test_timm(tmp_path):
    if not HAS_TIMM:
        python("-m", "pip", "install", "--no-deps", "--target", str(tmp_path), "timm")
    assert python("-c", TIMM, str(tmp_path)).stdout == "True triton\n" * 2


def test_a_70b_model_is_patched_on_the_meta_device():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=80, **sizes)
        )
        report = normswap.report(normswap.patch(model, strict=True))
    assert (len(report.swapped), len(report.fused)) == (161, 80)


@pytest.mark.exhaustive
@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "openai-community/gpt2",
        "google-t5/t5-small",
        "google/vit-base-patch16-224",
        "facebook/dinov2-small",
        "openai/whisper-tiny",
    ],
)
def test_real_checkpoints_give_their_stock_outputs(name):
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    ids = torch.randint(1000, 2000, (1, 8), device=DEVICE)
    examples = {
        "input_ids": ids,
        "pixel_values": randn(1, 3, 224, 224),
        "input_features": randn(1, 80, 3000),
    }
    inputs = {model.main_input_name: examples[model.main_input_name]}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    with torch.no_grad():
        expected = model(**inputs).last_hidden_state
        actual = normswap.patch(model, kernel="triton", strict=True)(**inputs).last_hidden_state
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert backends(model) == {"triton"}


@pytest.mark.hub
def test_a_real_language_model_gives_its_stock_logits_through_every_site():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        "Norms are nearly", return_tensors="pt"
    )
    with torch.no_grad():
        expected = model(**inputs.to(DEVICE)).logits
        actual = normswap.patch(model, kernel="triton", strict=True)(**inputs).logits
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    sites = [entry for entry in normswap.report(model).sites if entry.computes != "unpad"]
    assert [entry.backend for entry in sites] == ["triton"] * 60
