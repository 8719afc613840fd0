import collections

import pytest

from tests.fuse import generator


@pytest.mark.sampled(4)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("first", range(0, 480, 60))
def test_generated_methods_compute_what_they_did(first, tmp_path):
    verdicts = [generator.judge(seed, tmp_path) for seed in range(first, first + 60)]
    assert not "\n".join(filter(None, [verdict.difference for verdict in verdicts]))
    totals = sum([verdict.counts for verdict in verdicts], collections.Counter())
    assert totals["fused"] >= 0.4 * totals["sites"]
    assert totals["whole"] >= 0.5 * len(verdicts)
