"""Adds a layer for multi-token prediction to a tiny model, under the names of its published checkpoints.

The layer is transformers' own, and is trained until it knows one sequence.
"""

import re

import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn import functional

from tests.support.drafters import one_thread
from tests.support.models import FAMILIES, edit_json, save_tiny_model

_QWEN = {"layer_types": ["full_attention"], "mlp_only_layers": None}
# These make a family's one layer of the kind that predicts.
_LAYER_OPTIONS = {
    "DeepseekV3": {"first_k_dense_replace": 0},
    "GlmMoeDsa": {"first_k_dense_replace": 0, "indexer_types": ["full"]},
    "DeepseekV4": {"compress_ratios": [0], "num_hash_layers": 0},
    "Qwen3_5Text": _QWEN,
    "Qwen3_5MoeText": _QWEN,
}
MTP_FAMILIES = list(_LAYER_OPTIONS)
_QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}


class _Inputs(nn.Module):
    def __init__(self, norm_class, size, has_streams):
        super().__init__()
        self.enorm = norm_class(size)
        self.hnorm = norm_class(size)
        if has_streams:
            self.e_proj = nn.Linear(size, size, bias=False)
            self.h_proj = nn.Linear(size, size, bias=False)
        else:
            self.eh_proj = nn.Linear(2 * size, size, bias=False)

    def forward(self, embeddings, hidden):
        if hasattr(self, "eh_proj"):
            return self.eh_proj(torch.cat((self.enorm(embeddings), self.hnorm(hidden)), -1))
        return self.e_proj(self.enorm(embeddings))[:, :, None] + self.h_proj(self.hnorm(hidden))


def _run(body, tokens, layer_input=None):
    """Returns the final hidden states, and those that the next prediction takes: with residual streams, all of them."""
    outputs = []
    hooks = [body.layers[-1].register_forward_hook(lambda layer, inputs, output: outputs.append(output))]
    if layer_input is not None:
        hooks.append(body.layers[0].register_forward_pre_hook(lambda layer, inputs: (layer_input, *inputs[1:])))
    final = body(tokens, use_cache=False).last_hidden_state
    for hook in hooks:
        hook.remove()
    return final, outputs[0] if hasattr(body, "hc_head") else final


@one_thread()
def add_mtp_layer(model, family, token_ids, scratch):
    options = FAMILIES[family] | _LAYER_OPTIONS[family] | {"num_hidden_layers": 1, "initializer_range": 0.02}
    target, head = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        for folder in (model, save_tiny_model(scratch, **options))
    )
    target.requires_grad_(False)
    inputs = _Inputs(type(target.model.norm), target.config.hidden_size, has_streams=family == "DeepseekV4")
    tokens = torch.tensor([token_ids])
    embeddings = target.model.embed_tokens(tokens)
    _, target_hidden = _run(target.model, tokens)
    optimizer = torch.optim.AdamW([*inputs.parameters(), *head.parameters()], 1e-2, fused=True)
    for _ in range(40):
        hidden = target_hidden[:, :-1]
        loss = 0
        for ahead in (1, 2):
            final, hidden = _run(head.model, tokens[:, ahead:-1], inputs(embeddings[:, ahead:-1], hidden[:, :-1]))
            loss += functional.cross_entropy(target.lm_head(final)[0], tokens[0, ahead + 1 :])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    # Qwen3.5's checkpoints store these experts one by one, whichever way they store the model's own.
    head.save_pretrained(scratch)
    trained = safetensors.torch.load_file(scratch / "model.safetensors") | inputs.state_dict()
    weights = safetensors.torch.load_file(model / "model.safetensors")
    for name, tensor in trained.items():
        if not re.match(r"(.*\.)?(embed|embed_tokens|head|lm_head)\.", name):
            weights[_published_name(name, family, target.config.num_hidden_layers)] = tensor.bfloat16()
    safetensors.torch.save_file(weights, model / "model.safetensors", {"format": "pt"})
    edit_json(model / "config.json", num_nextn_predict_layers=1)


def _published_name(name, family, num_layers):
    name = re.sub(r"^model\.(language_model\.)?", "", name)
    if family.startswith("Qwen"):
        first, _, rest = name.partition(".")
        return f"mtp.{_QWEN_NAMES.get(first, first)}.{rest}"
    name = name.removeprefix("layers.0.")
    if family == "DeepseekV4":
        return "mtp.0." + name.replace("hc_head.hc_", "hc_head_")
    return f"model.layers.{num_layers}." + re.sub(r"^norm\.", "shared_head.norm.", name)
