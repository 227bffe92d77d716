"""A worker that runs out of memory in the middle of any step that starts a prompt with a certain token."""

import os

# The tiny models have this token, and their tokenisers never make it.
FAILS_IN_A_WORKER = 518


def run_worker(start):
    """Stands in for a worker's entry point. Only the worker whose global rank is FAULTY_RANK fails."""
    from common_engine.executor.multiproc import worker_service
    from common_engine.layers.linear import RowParallelLinear
    from common_engine.worker.model_runner import ModelRunner

    forward = ModelRunner.forward
    project = RowParallelLinear.__call__
    is_doomed = False

    def note_prompts(runner, inputs):
        nonlocal is_doomed
        is_doomed = any(inputs.input_ids[row] == FAILS_IN_A_WORKER for row, _, first, _ in inputs.spans if first == 0)
        forward(runner, inputs)

    def project_or_fail(*arguments, **options):
        if is_doomed:
            raise MemoryError("no room for the test's prompt")
        return project(*arguments, **options)

    if start.layout.global_rank == int(os.environ["FAULTY_RANK"]):
        ModelRunner.forward = note_prompts
        RowParallelLinear.__call__ = project_or_fail
    worker_service.run_worker(start)
