"""Loads a drafter's weights, in the node's own process, and makes its proposer."""

from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.distributed.process_group import ProcessGroup
from common_engine.executor.drafter_files import DrafterFiles
from common_engine.executor.step_executor import StepExecutor
from common_engine.executor.warm_up import open_warm
from common_engine.loading.tensors import StoredTensors
from common_engine.models.decoder import Decoder, Ends
from common_engine.models.eagle import Eagle
from common_engine.models.medusa import MedusaHeads
from common_engine.models.weights import Weights
from common_engine.speculation.draft_model import DraftModel
from common_engine.speculation.eagle import EagleDrafter
from common_engine.speculation.medusa import MedusaDrafter
from common_engine.speculation.proposer import Proposer
from common_engine.worker.interface import LoadedModel, WorkerConfig
from common_engine.worker.worker import Worker, build_model, fitting, open_kernels, weights_of


class DrafterLoader:
    """It is never split. Beside a model in this process, it shares the threads, the embedding and the output layer."""

    def __init__(
        self, worker_config: WorkerConfig, found: DrafterFiles, model: LoadedModel, *, owns_process: bool
    ) -> None:
        self._settings, self._config = worker_config.settings, found.config or worker_config.config
        beside, alone = model if isinstance(model, Worker) else None, ProcessGroup(ParallelLayout())
        self._kernels = kernels = beside.kernels if beside else open_kernels(worker_config, owns_process=owns_process)
        own = WorkerConfig(self._settings, found.checkpoint or worker_config.checkpoint, self._config, found.files)
        with fitting("the drafter. Choose a smaller one"):
            if self._settings.speculative == "draft":
                self._loaded: Worker | MedusaHeads = Worker(
                    own, kernels, alone, build_model(own, weights_of(own, kernels, alone))
                )
                return
            if beside and isinstance(beside.model, Decoder):
                self._ends = beside.model.ends
            else:
                self._ends = Ends(worker_config.config, weights_of(worker_config, kernels, alone))
            tensors = StoredTensors(found.files, found.config.scheme if found.config else None)
            weights = Weights(tensors, kernels, alone, round_to_int8=self._config.rounds_to_int8)
            if self._settings.speculative == "eagle":
                self._loaded = Worker(own, kernels, alone, Eagle(self._config, weights, tensors.names, self._ends))
            else:
                self._loaded = MedusaHeads(self._config, weights, tensors.names, self._ends)

    def open(self, num_blocks: int, context: int) -> Proposer:
        if isinstance(self._loaded, MedusaHeads):
            return MedusaDrafter(self._loaded, self._kernels)
        context, vocab_size = min(context, self._config.max_positions), self._config.vocab_size
        runner, _ = open_warm(self._loaded, self._settings, vocab_size, num_blocks, context)
        executor, settings = StepExecutor(runner, vocab_size), self._settings
        limits = settings.block_size, context, settings.max_num_batched_tokens
        if settings.speculative == "draft":
            return DraftModel(executor, *limits)
        return EagleDrafter(executor, *limits, self._ends.norm)
