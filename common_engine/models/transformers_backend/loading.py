"""Has transformers load a model from safetensors, and then swaps its linear layers for Baton's."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from common_engine.checkpoint.files import Checkpoint
from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.layers.quantization import Matrix
from common_engine.loading.tensors import StoredTensors, Tensors
from common_engine.models.transformers_backend.inspection import ADVICE, Unfit, blank_module, linear_layers, refusing
from common_engine.models.transformers_backend.layers import PluggedLinear
from common_engine.models.weights import Weights


class _ModuleTensors:
    """Only transformers knows all its older names for a weight, but it is never shown a quantised one."""

    def __init__(self, module: Any, stored: Tensors, quantized: set[str]) -> None:
        self._module, self._stored, self._quantized = module, stored, quantized

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor: torch.Tensor = self._module.get_parameter(name).detach()
        return tensor

    def matrix(self, layer: str, outputs: int, inputs: int) -> Matrix:
        if layer in self._quantized:
            return self._stored.matrix(layer, outputs, inputs)
        weight = self.read(f"{layer}.weight")
        return weight.T if isinstance(self._module.get_submodule(layer), Conv1D) else weight


def load_module(checkpoint: Checkpoint, dtype: torch.dtype, weights: Weights) -> Any:
    """All but the embedding and the linear layers is in float32, as activations are."""
    blank, stored = blank_module(checkpoint), weights.tensors
    quantized = stored.quantized_layers if isinstance(stored, StoredTensors) else set()
    with refusing("transformers cannot load its weights"):
        module, report = type(blank).from_pretrained(
            None,
            config=blank.config,
            state_dict=_state(blank, stored, quantized, dtype),
            dtype=dtype,
            attn_implementation="eager",
            output_loading_info=True,
        )
    if missing := report["missing_keys"]:
        raise Unfit(f"its weights lack {min(missing)}. Check that its config.json belongs to them.")
    _plug_in(module, weights.reading(_ModuleTensors(module, stored, quantized)))
    if isinstance(stored, StoredTensors):
        with refusing("its AWQ scales do not fit transformers' module"):
            _scale_activations(module, stored, weights.place)
    embedding = module.get_input_embeddings()
    for tensor in (*module.parameters(), *module.buffers()):
        is_widened = tensor.is_floating_point() and tensor is not embedding.weight
        # A copy, so that nothing is left that maps the checkpoint's files.
        tensor.data = tensor.data.to(weights.place, torch.float32 if is_widened else tensor.dtype, copy=True)
    embedding.register_forward_hook(lambda _module, _inputs, out: out.float())
    return module.requires_grad_(False).eval()


def _state(blank: Any, stored: Tensors, quantized: set[str], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    if not isinstance(stored, StoredTensors):
        return {name: stored.read(name, *weight.shape) for name, weight in blank.named_parameters()}
    layers = linear_layers(blank)
    if others := quantized - layers.keys():
        raise Unfit(f"{min(others)} is quantised, but is no linear layer in transformers' module. {ADVICE}")
    kept = (name for name in stored.names if name.endswith(".bias") or name.rpartition(".")[0] not in quantized)
    state = {name: stored.as_stored(name) for name in kept}
    for name, tensor in state.items():
        if name.endswith(".weight") and not (tensor.is_floating_point() and tensor.element_size() > 1):
            raise Unfit(f"{name} is {tensor.dtype}, and its config.json does not say how that is quantised. {ADVICE}")
    # These stand-ins take no memory.
    return state | {
        f"{name}.weight": torch.zeros(1, dtype=dtype).expand(layers[name].weight.shape) for name in quantized
    }


def _plug_in(module: Any, weights: Weights) -> None:
    head, layers = module.get_output_embeddings(), linear_layers(module)
    while layers:  # each one's memory is freed before the next is packed
        name, layer = layers.popitem()
        outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
        # These see only some of a step's rows.
        takes_adapters, bias = layer is not head and ".experts." not in name, layer.bias is not None
        if takes_adapters:
            packed = weights.spreading({name: ShardSlice.whole(outputs)}, inputs, bias=bias)
        else:
            packed = weights.whole(name, outputs, inputs, bias=bias)
        module.set_submodule(name, PluggedLinear(packed, outputs, weights.place, takes_adapters=takes_adapters))


def _scale_activations(module: Any, stored: StoredTensors, place: torch.device) -> None:
    """Where AWQ has no linear layer before to fold a layer's input scales into, it divides the activation by them."""
    for name in set(stored.activation_scales) - module.state_dict().keys():
        scales = stored.as_stored(name).to(place, torch.float32, copy=True)
        activation = module.get_submodule(name.removesuffix(".scales"))
        activation.register_forward_hook(lambda _module, _inputs, out, scales=scales: out / scales)
