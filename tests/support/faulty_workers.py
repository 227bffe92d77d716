"""A worker that runs out of memory in the middle of any step that starts a prompt with a certain token."""

import os
from pathlib import Path

# The tiny models have this token, and their tokenisers never make it.
FAILS_IN_A_WORKER = 518
# While the switch `crowded` is on, its experts also fail on more rows than this, whichever rank they come from.
MAX_ROWS = 40


def run_worker(start):
    """Stands in for a worker's entry point. Only the worker whose global rank is FAULTY_RANK fails."""
    from common_engine.executor.multiproc import worker_service
    from common_engine.kernels.cpu.linear import CpuMoE
    from common_engine.layers.linear import RowParallelLinear
    from common_engine.worker.model_runner import ModelRunner

    forward = ModelRunner.forward
    project = RowParallelLinear.__call__
    run_gate_up = CpuMoE.run_gate_up
    is_doomed = False

    def note_prompts(runner, inputs):
        nonlocal is_doomed
        is_doomed = any(inputs.input_ids[row] == FAILS_IN_A_WORKER for row, _, first, _ in inputs.spans if first == 0)
        forward(runner, inputs)

    def project_or_fail(*arguments, **options):
        if is_doomed:
            raise MemoryError("no room for the test's prompt")
        return project(*arguments, **options)

    def run_experts_or_fail(kernel, x, *others):
        if len(x) > MAX_ROWS and Path(os.environ.get("FAULTS", "/absent"), "crowded").exists():
            raise MemoryError("no room for so many rows")
        return run_gate_up(kernel, x, *others)

    if start.layout.global_rank == int(os.environ["FAULTY_RANK"]):
        ModelRunner.forward = note_prompts
        RowParallelLinear.__call__ = project_or_fail
        CpuMoE.run_gate_up = run_experts_or_fail
    worker_service.run_worker(start)
