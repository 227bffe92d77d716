"""The search for tiles, on a kernel whose time and faults are known. The rehearsal runs it on the real ones."""

import math
from types import SimpleNamespace

import torch

from benchmarks.gpu_report.parts import operations
from benchmarks.gpu_report.parts.sweep import TileSearch
from common_engine.distributed.device import Device


def test_the_search_finds_the_fastest_tiles_that_compile_and_are_right(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(operations, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def build(table):
        out = torch.empty(3, 4)

        def kernel(_, x):
            tiles = table.choose("copy", {"rows": 3}, {"BLOCK": 16, "num_warps": 4, "num_stages": 2})
            if tiles["num_stages"] > 3:
                raise RuntimeError("out of shared memory")
            # With too few warps it is quickest, but leaves the last row as the previous launch wrote it.
            num_rows = 3 if tiles["num_warps"] >= 4 else 2
            out[:num_rows] = x[:num_rows]
            clock.now += (1 + abs(math.log2(tiles["BLOCK"] / 64))) * tiles["num_warps"] / tiles["num_stages"]
            return out.double()

        return [operations.Operation(kernel, 2, torch.randn(3, 4))]

    search = TileSearch(Device(), build, tmp_path / "lock")
    (launch,) = search.launches
    trials = list(search.tune(launch, max_candidates=30))
    winner = [trial for trial in trials if trial["outcome"] == "faster"][-1]
    assert winner["tiles"] == {"BLOCK": 64, "num_warps": 4, "num_stages": 3}
    assert math.isclose(winner["speedup"], 4.5)
    assert {trial["tiles"]["num_warps"] for trial in trials if trial["outcome"] == "wrong result"} == {2}
    assert {trial["tiles"]["num_stages"] for trial in trials if trial["outcome"] == "does not compile"} == {4}
