import re

import pytest

from recipes import quantize_mlp
from tests.folders import offline  # noqa: F401

pytestmark = pytest.mark.usefixtures("offline")


def test_the_quantised_mlp_is_close(language_model, capsys):
    quantize_mlp.main(["--model", language_model, "--layer", "0", "--sequences", "1"])
    errors = re.findall(r"against fp32 ([\d.]+)", capsys.readouterr().out)
    assert len(errors) == 3
    assert max(map(float, errors)) < 0.1


def test_a_mistyped_model_is_named():
    with pytest.raises(SystemExit, match="cannot load no/such-model"):
        quantize_mlp.main(["--model", "no/such-model"])
