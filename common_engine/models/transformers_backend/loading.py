"""Has transformers load a model from safetensors, and then replaces its linear layers with Baton's."""

import dataclasses
from collections.abc import Collection
from typing import Any, Protocol, runtime_checkable

import torch
from transformers.pytorch_utils import Conv1D

from common_engine.checkpoint.files import Checkpoint
from common_engine.layers.context import ModelContext
from common_engine.layers.linear import ReplicatedLinear
from common_engine.layers.quantization import Matrix
from common_engine.layers.weights import WeightSource
from common_engine.models.transformers_backend.inspection import (
    SEE_DOCS,
    UnsupportedModel,
    build_meta_module,
    errors_as_unsupported,
    find_linear_layers,
)
from common_engine.models.transformers_backend.layers import LinearModule


@runtime_checkable
class CheckpointWeights(WeightSource, Protocol):
    """Weights that come from files, and so can be listed. Random weights cannot."""

    names: Collection[str]
    quantized_layers: set[str]
    activation_scales: list[str]

    def read_unchecked(self, name: str) -> torch.Tensor: ...


class _ModuleWeights:
    """Reads plain weights from the loaded module, because only transformers knows all its older names for them.

    transformers is never shown a quantised weight, so those come from the checkpoint.
    """

    def __init__(self, module: Any, checkpoint_weights: WeightSource, quantized_layers: set[str]) -> None:
        self._module = module
        self._checkpoint_weights = checkpoint_weights
        self._quantized_layers = quantized_layers

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor: torch.Tensor = self._module.get_parameter(name).detach()
        return tensor

    def read_indices(self, name: str, *shape: int, limit: int) -> torch.Tensor:
        return self._checkpoint_weights.read_indices(name, *shape, limit=limit)

    def read_kv_scales(self, layer_index: int) -> tuple[float, float]:
        return self._checkpoint_weights.read_kv_scales(layer_index)

    def read_matrix(self, prefix: str, output_size: int, input_size: int) -> Matrix:
        if prefix in self._quantized_layers:
            return self._checkpoint_weights.read_matrix(prefix, output_size, input_size)
        weight = self.read(f"{prefix}.weight")
        return weight.T if isinstance(self._module.get_submodule(prefix), Conv1D) else weight


def load_module(ctx: ModelContext, checkpoint: Checkpoint) -> Any:
    """Returns the module with everything but its embedding and linear layers in float32, as the activations are."""
    weights = ctx.weights
    dtype = getattr(torch, ctx.config.dtype)
    meta_module = build_meta_module(checkpoint)
    with errors_as_unsupported("transformers cannot load its weights"):
        module, loading_info = type(meta_module).from_pretrained(
            None,
            config=meta_module.config,
            state_dict=_state_dict(meta_module, weights, dtype),
            dtype=dtype,
            attn_implementation="eager",
            output_loading_info=True,
        )
    if missing := loading_info["missing_keys"]:
        raise UnsupportedModel(f"its weights lack {min(missing)}. Check that its config.json belongs to them.")
    quantized_layers = weights.quantized_layers if isinstance(weights, CheckpointWeights) else set()
    _replace_linear_layers(dataclasses.replace(ctx, weights=_ModuleWeights(module, weights, quantized_layers)), module)
    if isinstance(weights, CheckpointWeights):
        with errors_as_unsupported("its AWQ scales do not fit transformers' module"):
            _apply_activation_scales(module, weights, ctx.device)
    embedding = module.get_input_embeddings()
    for tensor in (*module.parameters(), *module.buffers()):
        needs_float32 = tensor.is_floating_point() and tensor is not embedding.weight
        # This always copies, so that nothing is left that maps the checkpoint's files.
        tensor.data = tensor.data.to(ctx.device, torch.float32 if needs_float32 else tensor.dtype, copy=True)
    embedding.register_forward_hook(lambda _module, _inputs, output: output.float())
    return module.requires_grad_(False).eval()


def _state_dict(meta_module: Any, weights: WeightSource, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    if not isinstance(weights, CheckpointWeights):
        return {name: weights.read(name, *weight.shape) for name, weight in meta_module.named_parameters()}
    linear_layers = find_linear_layers(meta_module)
    if others := weights.quantized_layers - linear_layers.keys():
        raise UnsupportedModel(
            f"{min(others)} is quantised, but is no linear layer in transformers' module. {SEE_DOCS}"
        )
    state_dict = {
        name: weights.read_unchecked(name)
        for name in weights.names
        if name.endswith(".bias") or name.rpartition(".")[0] not in weights.quantized_layers
    }
    for name, tensor in state_dict.items():
        if name.endswith(".weight") and not (tensor.is_floating_point() and tensor.element_size() > 1):
            raise UnsupportedModel(
                f"{name} is {tensor.dtype}, and its config.json does not say how that is quantised. {SEE_DOCS}"
            )
    for prefix in weights.quantized_layers:
        # transformers gets a placeholder that takes no memory.
        state_dict[f"{prefix}.weight"] = torch.zeros(1, dtype=dtype).expand(linear_layers[prefix].weight.shape)
    return state_dict


def _replace_linear_layers(ctx: ModelContext, module: Any) -> None:
    lm_head = module.get_output_embeddings()
    originals = find_linear_layers(module)
    while originals:
        # Each original is popped, so that its memory is freed before the next is packed.
        prefix, original = originals.popitem()
        if isinstance(original, Conv1D):
            input_size, output_size = original.weight.shape
        else:
            output_size, input_size = original.weight.shape
        # The LM head and the experts see only some of a step's rows, so they cannot take adapters.
        takes_adapters = original is not lm_head and ".experts." not in prefix
        layer_ctx = ctx if takes_adapters else dataclasses.replace(ctx, lora=None)
        if original is lm_head:
            head_config = dataclasses.replace(ctx.config, load_quantization=ctx.config.embedding_quantization)
            layer_ctx = dataclasses.replace(layer_ctx, config=head_config)
        layer = ReplicatedLinear(layer_ctx, prefix, input_size, output_size, bias=original.bias is not None)
        module.set_submodule(prefix, LinearModule(ctx, layer, index=len(originals), output_size=output_size))


def _apply_activation_scales(module: Any, weights: CheckpointWeights, device: torch.device) -> None:
    """Where AWQ has no earlier linear layer to fold a layer's input scales into, it divides the activation by them."""
    for name in set(weights.activation_scales) - module.state_dict().keys():
        scales = weights.read_unchecked(name).to(device, torch.float32, copy=True)
        activation = module.get_submodule(name.removesuffix(".scales"))
        activation.register_forward_hook(lambda _module, _inputs, output, scales=scales: output / scales)
