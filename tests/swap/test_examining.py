"""What `patch` costs, and that it and its checks run nothing that stock would not."""

import copy
import gc
import sys
import threading
import tracemalloc
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import normswap
from normswap.recognize.quiet import no_warnings
from tests.models import batch, build
from tests.support import DEVICE


class Observer(nn.Module):
    calls = 0

    def forward(self, weight):
        self.calls += 1
        return weight * 1


@pytest.mark.parametrize("kernel", ["triton", "auto"])
@pytest.mark.parametrize(
    "name", ["self_attn.k_norm", "self_attn.q_norm", "post_attention_layernorm", "mlp.up_proj"]
)
def test_a_parametrisation_runs_once_a_call_and_never_for_patch_or_the_report(name, kernel):
    model, observer = build("qwen3"), Observer()
    parametrize.register_parametrization(
        model.model.layers[0].get_submodule(name), "weight", observer
    )
    observer.calls = 0
    normswap.report(normswap.patch(model, kernel=kernel))
    for calls in (1, 2):
        model(**batch("qwen3"))
        normswap.report(model)
        assert observer.calls == calls


class ReadsTwice(nn.LayerNorm):
    def forward(self, x):
        return self.normalize(x.to(self.weight.dtype))

    def normalize(self, x):
        return nn.functional.layer_norm(x, self.normalized_shape, self.weight, self.bias)


@pytest.mark.parametrize("is_keyword", [False, True])
def test_and_as_often_as_the_norm_reads_its_weight(is_keyword):
    norm, observer = ReadsTwice(8, device=DEVICE), Observer()
    parametrize.register_parametrization(norm, "weight", observer)
    observer.calls, x = 0, torch.ones(2, 8, device=DEVICE)
    normswap.patch(norm, kernel="triton")
    norm(x=x) if is_keyword else norm(x)
    assert "parametrisation" in normswap.report(norm).swapped[0].reason
    assert observer.calls == 2


@pytest.mark.parametrize("name", ["__call__", "_call_impl"])
def test_a_replaced_module_call_sees_every_module(name, monkeypatch):
    stock, inputs = build("qwen3", num_hidden_layers=1), batch("qwen3")
    model, seen = normswap.patch(copy.deepcopy(stock), kernel="triton"), []
    model(**inputs)
    original = getattr(nn.Module, name)

    def call(self, *args, **kwargs):
        seen[-1].append(type(self).__name__)
        return original(self, *args, **kwargs)

    monkeypatch.setattr(nn.Module, name, call)
    for each in (model, stock):
        seen.append([])
        each(**inputs)
    assert seen[0] == seen[1]


class Pooling(nn.Module):
    def forward(self, features):
        return features["token_embeddings"].mean(1)


class ImplicitAxis(nn.Module):
    def forward(self, x):
        return nn.functional.softmax(x)


@pytest.mark.parametrize("cls", [Pooling, ImplicitAxis])
def test_code_that_warns_on_stand_ins_does_not_reach_the_user(cls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        normswap.patch(nn.Sequential(nn.LayerNorm(8), cls()))
        assert warnings.filters == filters
    assert not caught


def test_other_threads_still_warn_meanwhile():
    with pytest.warns(UserWarning) as caught, no_warnings():
        warnings.warn("ours", stacklevel=1)
        (thread := threading.Thread(target=warnings.warn, args=["theirs"])).start()
        thread.join()
    assert [str(warning.message) for warning in caught] == ["theirs"]


@pytest.mark.parametrize("recompute", [False, True])
def test_the_work_and_the_memory_of_patch_grow_with_the_depth_and_no_faster(recompute):
    def cost(depth):
        with torch.device("meta"):
            layer = lambda: nn.Sequential(nn.LayerNorm(8), *[nn.Linear(8, 8) for _ in range(6)])  # noqa: E731
            model, calls = nn.Sequential(*[layer() for _ in range(depth)]), [0]
        gc.collect()
        tracemalloc.start()
        sys.setprofile(lambda *_: calls.__setitem__(0, calls[0] + 1))
        try:
            normswap.patch(model, recompute=recompute)
        finally:
            sys.setprofile(None)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return calls[0], peak

    cost(2)
    (few_calls, small), (many_calls, large) = cost(8), cost(80)
    assert many_calls <= 12 * few_calls
    assert large <= 12 * small
