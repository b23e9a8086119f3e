"""The PyTorch baselines of `benchmarks/cpu/layer.py`."""

import sys

import numpy as np
import pytest

from benchmarks.common.shapes import SHAPES
from benchmarks.cpu.contenders import jmoe_contender
from benchmarks.cpu.peers import Peers
from benchmarks.cpu.race import Entry, check_agreement
from benchmarks.cpu.workload import Workload


@pytest.mark.parametrize(("dtype", "train"), [("bfloat16", False), ("float32", True)])
def test_transformers_computes_the_same_layer(dtype, train):
    workload = Workload(SHAPES["tiny"])
    batches = workload.batches(16, "zipf")
    ours = jmoe_contender([workload.layer(workload.experts(dtype), "xla")], train)
    _, expected = ours.warm_up(batches, patience=None)
    with Peers(workload) as peers:
        for path, peer in peers.transformers(sys.executable, dtype, 2, train).items():
            seconds, results = peer.warm_up(batches, patience=None)
            assert seconds > 0
            check_agreement(Entry(path, dtype), results, expected)
            with pytest.raises(SystemExit, match="on the median token"):
                check_agreement(Entry(path, dtype), np.roll(results, 1, axis=1), expected)
