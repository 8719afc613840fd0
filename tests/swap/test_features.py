"""A feature is a folder and a line."""

import re
import shutil

import pytest
import torch
from torch import nn

import normswap
from normswap.patched.feature import Feature
from normswap.patched.method import Interceptor
from normswap.patched.state import Row
from normswap.reasons import Reason, Reasons
from normswap.swap import features
from tests.support import ROOT, python

PROGRAM = """
import pkgutil, sys
sys.path.insert(0, sys.argv[1])
import peft, normswap
assert normswap.__file__.startswith(sys.argv[1])
for module in pkgutil.walk_packages(normswap.__path__, "normswap."):
    if not module.name.endswith(("__main__", "sitecustomize")):
        __import__(module.name)

import copy
from tests.models import FAMILIES, assert_same_step, batch, build
head, sizes = FAMILIES["qwen3"]
FAMILIES["qwen3_moe"] = head, sizes | dict(num_experts=2, num_experts_per_tok=2, moe_intermediate_size=16)
config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
stock = peft.get_peft_model(build("qwen3_moe"), config)
model = normswap.patch(copy.deepcopy(stock), kernel="triton")
assert_same_step(model, stock, batch("qwen3_moe"))
print(*{entry.computes for entry in normswap.report(model).sites}, sep="\\n")
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("folder", "left"),
    [("lora", {"experts"}), ("experts", {"LoRA layer"}), ("unpad", {"experts", "LoRA layer"})],
    ids=["lora", "experts", "unpad"],
)
def test_the_package_works_without_a_features_folder_and_line(folder, left, tmp_path):
    package = shutil.copytree(ROOT / "normswap", tmp_path / "normswap")
    shutil.rmtree(package / folder)
    listing = package / "swap" / "features.py"
    listing.write_text(listing.read_text().replace(f'    "{folder}",\n', ""))
    kinds = set(python("-c", PROGRAM, str(tmp_path)).stdout.splitlines())
    assert kinds & {"experts", "LoRA layer"} == left


def test_the_manuals_feature_works_as_written(monkeypatch):
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    source = re.search(r"## Adding a feature.*?```python(.*?)```", page, re.S)[1]
    names = {c.__name__: c for c in (Feature, Interceptor, Row, Reason, Reasons)} | {"nn": nn}
    exec(source, names)
    monkeypatch.setattr(features, "FEATURES", [names["FEATURE"]])
    model, x = normswap.patch(nn.Sequential(nn.LayerNorm(8), nn.Dropout(1.0))), torch.randn(2, 8)
    assert not model(x).any()
    assert [entry.reason for entry in normswap.report(model).sites] == ["it is in training mode"]
    assert model.eval()(x).equal(model[0](x))
    assert [entry.backend for entry in normswap.report(model).sites] == ["triton"]
