"""Finds the files of a worker's LoRA adapters, checks them against its layers, and loads them."""

from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.layers.lora import LoRAManager, LoRASource
from common_engine.loading.lora import LoRAAdapter, find_adapter
from common_engine.loading.lora_weights import LoRAFile
from common_engine.support.errors import StartupError
from common_engine.worker.interface import WorkerConfig


class AdapterLoader:
    """An adapter is named by its digest. One that was not known at the start also needs its `source`."""

    def __init__(self, worker_config: WorkerConfig, parallel: ParallelLayout) -> None:
        self._settings = worker_config.settings
        self._config = config = worker_config.config
        self._layers_of_other_stages = set(range(config.num_layers)) - set(parallel.local_layers(config.num_layers))
        self.manager = LoRAManager(
            [self._open(adapter) for adapter in worker_config.adapters],
            self._settings.num_lora_slots,
            config.dtype,
            self._settings.runtime_lora_rank,
        )

    def check_initial_adapters(self) -> None:
        for adapter in self.manager.adapters.values():
            self.manager.check_fits(adapter, self._layers_of_other_stages)

    def check(self, digest: str, source: str) -> None:
        adapter = self._find(digest, source)
        self.manager.check_fits(adapter, self._layers_of_other_stages)
        with adapter.open() as read:
            for module in adapter.modules:
                read(module)  # This refuses weights that are not finite.

    def load(self, slot: int, digest: str, source: str) -> None:
        self.manager.load(slot, self._find(digest, source))

    def _find(self, digest: str, source: str) -> LoRASource:
        if digest in self.manager.adapters:
            return self.manager.adapters[digest]
        adapter = find_adapter(f"at {source}", source, self._settings)
        if adapter.digest != digest:
            raise StartupError(f"The adapter at {source} is not the one that was loaded. Load it again.")
        return self._open(adapter)

    def _open(self, adapter: LoRAAdapter) -> LoRAFile:
        return LoRAFile(adapter, is_native=not self._config.transformers_backend)
