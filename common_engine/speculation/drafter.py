"""Loads a drafter's weights, in the node's own process, and makes its proposer."""

from common_engine.execution.executor import StepExecutor
from common_engine.execution.loaded import Blueprint, Loaded
from common_engine.execution.rank import Rank, build_model, fitting, open_kernels, weights_of
from common_engine.execution.warm_up import open_warm
from common_engine.models.decoder import Decoder, Ends
from common_engine.models.eagle import Eagle
from common_engine.models.medusa import MedusaHeads
from common_engine.models.peers import Peers
from common_engine.models.split import Split
from common_engine.models.tensors import StoredTensors
from common_engine.models.weights import Weights
from common_engine.speculation.draft_model import DraftModel
from common_engine.speculation.drafter_files import DrafterFiles
from common_engine.speculation.eagle import EagleDrafter
from common_engine.speculation.medusa import MedusaDrafter
from common_engine.speculation.proposer import Proposer


class Drafter:
    """It is never split. Beside a model in this process, it shares the threads, the embedding and the output layer."""

    def __init__(self, blueprint: Blueprint, found: DrafterFiles, model: Loaded, *, owns_process: bool) -> None:
        self._settings, self._config = blueprint.settings, found.config or blueprint.config
        beside, alone = model if isinstance(model, Rank) else None, Peers(Split())
        self._kernels = kernels = beside.kernels if beside else open_kernels(blueprint, owns_process=owns_process)
        own = Blueprint(self._settings, found.checkpoint or blueprint.checkpoint, self._config, found.files)
        with fitting("the drafter. Choose a smaller one"):
            if self._settings.speculative == "draft":
                self._loaded: Rank | MedusaHeads = Rank(
                    own, kernels, alone, build_model(own, weights_of(own, kernels, alone))
                )
                return
            if beside and isinstance(beside.model, Decoder):
                self._ends = beside.model.ends
            else:
                self._ends = Ends(blueprint.config, weights_of(blueprint, kernels, alone))
            tensors = StoredTensors(found.files, found.config.scheme if found.config else None)
            weights = Weights(tensors, kernels, alone, round_to_int8=self._config.rounds_to_int8)
            if self._settings.speculative == "eagle":
                self._loaded = Rank(own, kernels, alone, Eagle(self._config, weights, tensors.names, self._ends))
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
