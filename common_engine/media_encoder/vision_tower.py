"""A model's vision tower and projector, as transformers builds them, without the language model around them.

An image is encoded by itself, so its embeddings never depend on a batch. On a CPU, the linear layers run on Baton's
kernels and each head's attention on one thread, so the embeddings do not depend on the number of threads either.
"""

import contextlib
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.frontend.multimodal.families import image_processor_class
from common_engine.frontend.multimodal.image_files import read_pixels
from common_engine.kernels.interface import Kernels
from common_engine.kernels.selection import select_kernels
from common_engine.support.errors import StartupError, first_line
from common_engine.support.resources import usable_cores

_UNUSED_MODULES = ("language_model", "text_model", "lm_head", "audio_tower", "embed_audio")


class VisionTower:
    def __init__(self, settings: EngineSettings, checkpoint: Checkpoint, dtype: str) -> None:
        processor_class = image_processor_class(checkpoint)
        assert processor_class
        self._processor = processor_class(checkpoint)
        self._device = torch.device("cuda", 0) if settings.device == "cuda" else torch.device("cpu")
        self._model = _load_without_language_model(checkpoint, dtype).to(self._device)
        self._context: contextlib.AbstractContextManager[object]
        if settings.device == "cuda":
            # On a stream of its own, the tower does not hold up the engine's steps.
            torch.cuda.synchronize(self._device)
            self._context = torch.cuda.stream(torch.cuda.Stream(self._device))
            return
        num_threads = settings.threads or 1
        name = "reference" if settings.kernels == "triton" else settings.kernels
        _use_kernels(self._model, select_kernels(name, dtype, num_threads, shared_cores=settings.shared_cores))
        self._context = _AttentionByHead(usable_cores() if settings.shared_cores else num_threads)

    def __call__(self, data: bytes) -> torch.Tensor:
        """Returns a row on the host for each of the image's tokens: its embedding, and then any DeepStack features."""
        parts = []
        with self._context:
            for inputs in self._processor.preprocess(read_pixels(data)):
                tensors = {name: self._upload(torch.tensor(array)) for name, array in inputs.items()}
                output = self._model.get_image_features(**tensors, return_dict=True)
                features = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
                parts.append(torch.cat([_as_rows(each) for each in features], dim=1).cpu())
        return torch.cat(parts)

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, self._model.dtype if tensor.is_floating_point() else tensor.dtype)


def _as_rows(features: Any) -> torch.Tensor:
    """Takes a tensor, or a sequence that has the tensor of the one image."""
    tensor: torch.Tensor = features if isinstance(features, torch.Tensor) else features[0]
    return tensor.reshape(-1, tensor.shape[-1])


def _load_without_language_model(checkpoint: Checkpoint, dtype: str) -> Any:
    """transformers knows how every checkpoint names the tower's weights, and reads no others."""
    name = checkpoint.source.model
    stored = checkpoint.json("config.json")
    # A quantised checkpoint keeps its tower in plain weights, and the published Kimi K2.5 asks for flash-attn.
    for config_part in (stored, stored.get("text_config") or {}, stored.get("vision_config") or {}):
        config_part.pop("quantization_config", None)
        config_part.pop("_attn_implementation", None)
    config = transformers.AutoConfig.for_model(**stored)
    tower_class = _without_language_model(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)])
    if checkpoint.source.load_format == "dummy":
        return _with_random_weights(tower_class, config).to(getattr(torch, dtype))
    try:
        with _quiet_transformers():
            model, report = tower_class.from_pretrained(
                checkpoint.folder, config=config, dtype=getattr(torch, dtype), output_loading_info=True
            )
    except Exception as error:
        raise StartupError(f"Cannot load the vision tower of {name}: {first_line(error)}") from error
    if report["missing_keys"]:
        raise StartupError(
            f"The weights of {name} lack {min(report['missing_keys'])}, or hold it quantised. "
            "Serve only its text with --language-model-only."
        )
    if scales := [key for key in report["unexpected_keys"] if _is_scale_in(key, model)]:
        raise StartupError(f"The vision tower of {name} is quantised ({min(scales)}). Add --language-model-only.")
    return model


def _is_scale_in(key: str, model: nn.Module) -> bool:
    layer, _, suffix = key.rpartition(".")
    return suffix.startswith("weight_scale") and layer in dict(model.named_modules())


def _without_language_model(model_class: Any) -> Any:
    """The subclass keeps its base's name and module, by which transformers finds how to rename the weights."""

    def initialize(self: Any, config: Any) -> None:
        model_class.__init__(self, config)
        for parent in (self, self.base_model, getattr(self, "model", self)):
            for module_name in _UNUSED_MODULES:
                parent._modules.pop(module_name, None)
        self.all_tied_weights_keys = {}

    members = {
        "__init__": initialize,
        "__module__": model_class.__module__,
        "tie_weights": lambda *args, **kwargs: None,
    }
    return type(model_class.__name__, (model_class,), members)


def _with_random_weights(tower_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        model = tower_class(config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model.to_empty(device="cpu").initialize_weights()
    return model.eval()


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """It would list every weight of the language model as unexpected."""
    verbosity = transformers.logging.get_verbosity()
    has_progress_bar = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity(logging.ERROR)
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if has_progress_bar:
            transformers.logging.enable_progress_bar()


class _KernelLinear(nn.Module):
    def __init__(self, linear: nn.Linear, kernels: Kernels) -> None:
        super().__init__()
        bias = None if linear.bias is None else linear.bias.detach()
        self._kernel = kernels.create_linear(linear.weight.detach(), bias)
        # Some towers read their dtype from a layer's weight.
        self.weight = nn.Parameter(torch.empty(0))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1]).float().contiguous()
        return self._kernel(rows).view(*x.shape[:-1], -1)


def _use_kernels(model: nn.Module, kernels: Kernels) -> None:
    """All else then runs in float32, as it does in the language model."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            # torch's multi-head attention reads the weight of its output layer, which is a subclass, by itself.
            if type(child) is nn.Linear:
                setattr(parent, name, _KernelLinear(child, kernels))
    model.float()


class _AttentionByHead(torch.overrides.TorchFunctionMode):
    """Spreads the heads of torch's attention over threads, each of which computes whole heads by itself."""

    def __init__(self, num_threads: int) -> None:
        super().__init__()
        self._threads = ThreadPoolExecutor(num_threads, "vision", initializer=torch.set_num_threads, initargs=(1,))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        options = kwargs or {}
        mask = options.get("attn_mask")
        is_attention = func is functional.scaled_dot_product_attention and len(args) == 3
        if not is_attention or options.get("enable_gqa") or (mask is not None and mask.shape[1] != 1):
            return func(*args, **options)
        heads = zip(*(tensor.split(1, dim=1) for tensor in args), strict=True)
        return torch.cat(list(self._threads.map(lambda head: func(*head, **options), heads)), dim=1)
