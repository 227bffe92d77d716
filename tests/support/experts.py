"""A tiny DeepSeek whose routing favours a few experts."""

import safetensors.torch

from tests.support.models import FAMILIES, save_tiny_model


def save_skewed_deepseek(folder):
    """Of its 16 experts, every token chooses one, and many choose its two neighbours as well."""
    experts = {"n_routed_experts": 16, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1}
    save_tiny_model(folder, **FAMILIES["DeepseekV3"] | experts | {"num_hidden_layers": 3})
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load_file(path)
    for name, tensor in tensors.items():
        if name.endswith("e_score_correction_bias"):
            tensor.zero_()
            tensor[5] = 1
            tensor[6:8] = 0.35
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    return folder
