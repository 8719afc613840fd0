"""LoRA layers on a card whose tensor cores Triton does not use."""

import collections

import pytest

import normswap
from normswap.launch.compile import DeviceProperties
from normswap.lora import host, layer
from normswap.runtime import launcher
from normswap.runtime.cache import LayoutCache
from tests.lora import layers
from tests.lora.layers import FP16, an_input, assert_is_peft, no_norms, pair

pytestmark = no_norms


@pytest.mark.parametrize("p", [0, 0.3])
def test_before_ampere_cublas_multiplies_and_the_report_says_so(p, monkeypatch):
    bind, launches = launcher.bind, []

    def spy(describe, kernel, device, *settings):
        launches.append(describe(*settings))
        return bind(describe, kernel, device, *settings)

    monkeypatch.setattr(launcher, "bind", spy)
    monkeypatch.setattr(DeviceProperties, "has_tensor_cores", False)
    monkeypatch.setattr(host, "lacks_tensor_cores", host.lacks_tensor_cores.__wrapped__)
    monkeypatch.setattr(layer, "_plans", collections.defaultdict(LayoutCache))
    monkeypatch.setattr(layers, "reason", lambda model: normswap.report(model).sites[0].reason)
    model, stock = pair(FP16, lora_dropout=p)
    assert_is_peft(model, stock, an_input(FP16), FP16)
    assert not any(getattr(launch.arguments[-1], "rank", 0) for launch in launches)
    _, matmuls = normswap.report(model).sites
    assert matmuls.backend == "pytorch" and "no tensor cores" in matmuls.reason
