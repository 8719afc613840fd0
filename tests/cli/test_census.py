import json

import pytest

from tests.support import ON_CPU, python


@pytest.mark.exhaustive
def test_the_census_counts_the_chosen_models_and_gives_reasons():
    pytest.importorskip("accelerate")
    pytest.importorskip("diffusers")
    parts = ["models", "classes", "blocks", "rotations", "mlps", "steps"]
    command = ["-m", "benchmarks.census", "--parts", *parts, "--only", "llama", "bitnet", "pi05"]
    census = json.loads(python(*command, env=ON_CPU).stdout)
    llama = {"swapped": 65, "fused": 32, "skipped": {}, "fsdp_units": 32, "fsdp_same": True}
    assert census["models"]["llama"] == llama
    assert census["classes"]["LlamaRMSNorm"] == {"status": "swapped"}
    assert "inline" in census["classes"]["PI05AdaptiveRMSNorm"]["reason"]
    assert census["blocks"]["LlamaDecoderLayer"] == census["rotations"]["LlamaAttention"] == ""
    assert census["mlps"]["LlamaMLP"] == ""
    assert "none of SiLU" in census["mlps"]["BitNetMLP"]
    step = census["steps"]["llama"]
    assert list(step["uses"].values()) == ["", "", ""]
    assert step["triton"] > 0 == step["pytorch"]
