"""Loads a drafter's weights in the node's own process, and makes its proposer."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch

from common_engine.distributed.device import Device
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.distributed.process_group import ProcessGroup
from common_engine.executor.drafter_files import DrafterFiles
from common_engine.executor.step_executor import StepExecutor
from common_engine.executor.warm_up import open_warm
from common_engine.kernels.interface import Kernels
from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.layers.context import ModelContext
from common_engine.layers.weights import WeightSource
from common_engine.loading.model_loader import load_model, open_weights
from common_engine.loading.weights import SafetensorsWeights
from common_engine.models.eagle import EagleHead
from common_engine.models.eagle3 import Eagle3Head
from common_engine.models.interfaces import DraftHead, SupportsDraftHeads, SupportsMTP
from common_engine.models.medusa import MedusaHeads
from common_engine.scheduler.output import HiddenStates
from common_engine.speculation.draft_model import DraftModel
from common_engine.speculation.eagle import EagleDrafter
from common_engine.speculation.medusa import MedusaDrafter
from common_engine.speculation.proposer import Proposer
from common_engine.support.errors import StartupError
from common_engine.worker.interface import LoadedModel, WorkerConfig
from common_engine.worker.worker import Worker, explain_out_of_memory, open_kernels


class DrafterLoader:
    """A drafter has no tensor or pipeline parallelism.

    If the target model is in this process too, the drafter shares its kernel threads, its embedding and its LM head.
    """

    def __init__(
        self, worker_config: WorkerConfig, drafter: DrafterFiles, target: LoadedModel, *, owns_process: bool
    ) -> None:
        self._settings = worker_config.settings
        self._config = drafter.config or worker_config.config
        self._block_size = worker_config.block_layout.block_size
        if isinstance(target, Worker):
            self._kernels = target.kernels
        else:
            self._kernels = open_kernels(worker_config, owns_process=owns_process)
        self._drafter: Worker | MedusaHeads
        self._head: DraftHead | None = None
        with explain_out_of_memory("the drafter. Choose a smaller one"):
            if self._settings.speculative == "draft":
                self._drafter = self._load_draft_model(drafter)
            else:
                self._drafter = self._load_heads(drafter, _target_layers(worker_config, target, self._kernels))

    def open(self, num_blocks: int, max_model_len: int) -> Proposer:
        """Allocates the drafter's KV cache, with as many blocks as the target model's."""
        if isinstance(self._drafter, MedusaHeads):
            return MedusaDrafter(self._drafter, self._kernels, self._config.vocab_size, self._settings.max_num_logits)
        settings = self._settings
        max_model_len = min(max_model_len, self._config.max_position_embeddings)
        runner, _ = open_warm(self._drafter, settings, self._config, num_blocks, max_model_len)
        executor = StepExecutor(runner, self._config.vocab_size, settings.max_num_logits)
        if self._head is None:
            return DraftModel(executor, self._block_size, max_model_len, settings.max_num_batched_tokens)
        combine = partial(_run_on_device, self._head.combine_hidden_states, self._kernels.device)
        return EagleDrafter(executor, self._block_size, max_model_len, settings.max_num_batched_tokens, combine)

    def _load_draft_model(self, drafter: DrafterFiles) -> Worker:
        assert drafter.checkpoint
        weights = open_weights(self._config, drafter.files, self._kernels.device.torch_device)
        ctx = self._context(weights)
        return Worker(self._settings, ctx, load_model(ctx, drafter.checkpoint))

    def _load_heads(self, drafter: DrafterFiles, target: SupportsDraftHeads) -> Worker | MedusaHeads:
        if self._settings.speculative == "mtp":
            assert isinstance(target, SupportsMTP)
            ctx = self._context(open_weights(self._config, drafter.files, self._kernels.device.torch_device))
            self._head = target.build_mtp_head(ctx)
            return Worker(self._settings, ctx, self._head, takes_hidden_states=True)
        weights = SafetensorsWeights(drafter.files, drafter.config.quantization if drafter.config else None)
        ctx = self._context(weights)
        if self._settings.speculative == "medusa":
            return MedusaHeads(ctx, weights.names, target)
        if self._settings.speculative == "eagle3":
            self._head = Eagle3Head(ctx, weights.names, target, len(drafter.aux_layers))
        else:
            self._head = EagleHead(ctx, weights.names, target)
        return Worker(self._settings, ctx, self._head, takes_hidden_states=True)

    def _context(self, weights: WeightSource) -> ModelContext:
        # A drafter has one block table. A single layer forms one group anyway, and keeps its own kind of cache.
        layout = BlockLayout(self._config, self._block_size, is_single_group=self._config.num_layers > 1)
        return ModelContext(self._config, weights, self._kernels, ProcessGroup(ParallelLayout()), layout)


@torch.inference_mode()
def _run_on_device(
    function: Callable[[torch.Tensor], torch.Tensor], device: Device, rows: HiddenStates
) -> HiddenStates:
    wait_for_output = device.download([function(device.upload(rows))])
    return wait_for_output()[0]


def _target_layers(worker_config: WorkerConfig, target: LoadedModel, kernels: Kernels) -> SupportsDraftHeads:
    config = worker_config.config
    if isinstance(target, Worker):
        model = target.model
    else:
        # The target model is in other processes, so a copy of it with no decoder layers is loaded here.
        weights = open_weights(config, worker_config.files, kernels.device.torch_device)
        without_layers = dataclasses.replace(config, num_layers=0)
        ctx = ModelContext(without_layers, weights, kernels, ProcessGroup(ParallelLayout()), worker_config.block_layout)
        model = load_model(ctx, worker_config.checkpoint)
    if not isinstance(model, SupportsDraftHeads):
        raise StartupError(f"{config.architecture} cannot have draft heads. Use ngram or draft.")
    return model
