"""Trains EAGLE, EAGLE-3 and Medusa heads on a model's own completions, and saves them in the published layouts.

They are made of transformers' and torch's own layers, so they also check how Baton reads such heads.
"""

import argparse
import copy
import itertools
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama as llama

from baton import LLM, SamplingParams
from common_engine.config import DEFAULT_MODEL

MEDUSA_HEADS = 3
TASKS = ("Explain", "Write a short story about", "List five facts about", "Give advice on", "Write a poem about")
TOPICS = (
    "rivers",
    "bread",
    "chess",
    "glass",
    "sleep",
    "trains",
    "money",
    "bees",
    "music",
    "the moon",
    "Python",
    "rain",
)


class Example(NamedTuple):
    tokens: torch.Tensor
    embeddings: torch.Tensor
    hidden: torch.Tensor  # the model's last hidden states
    aux_hidden: torch.Tensor  # the outputs of the layers that EAGLE-3 takes, side by side


# The loss of hidden states that should give these tokens.
TokenLoss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Eagle(nn.Module):
    def __init__(self, config: transformers.LlamaConfig) -> None:
        super().__init__()
        self.config = copy.deepcopy(config)
        self.config.num_hidden_layers = 1
        self.config.initializer_range = 0.02
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size)
        body = transformers.LlamaModel(self.config)
        body.embed_tokens = None
        body.norm = nn.Identity()
        body.layers[0].input_layernorm = nn.Identity()
        self.layers = body.layers
        self._forward = body.forward

    def loss(self, example: Example, token_loss: TokenLoss) -> torch.Tensor:
        tokens, embeddings, hidden, _ = example
        # The input gets noise, because from the second draft token on the head is given its own imperfect outputs.
        given = torch.cat((embeddings[1:], hidden[:-1] + 0.1 * hidden.std() * torch.randn_like(hidden[:-1])), 1)
        guessed = self._forward(inputs_embeds=self.fc(given)[None], use_cache=False).last_hidden_state[0]
        return functional.smooth_l1_loss(guessed, hidden[1:]) + 0.3 * token_loss(guessed[:-1], tokens[2:])


class Eagle3(nn.Module):
    """Its LM head has only the tokens of `vocabulary`, in rising order."""

    def __init__(self, config: transformers.LlamaConfig, aux_layer_ids: list[int], vocabulary: torch.Tensor) -> None:
        super().__init__()
        size = config.hidden_size
        self.config = copy.deepcopy(config)
        self.config.update({"num_hidden_layers": 1, "draft_vocab_size": len(vocabulary)})
        self.config.eagle_aux_hidden_state_layer_ids = aux_layer_ids
        self.fc = nn.Linear(len(aux_layer_ids) * size, size, bias=False)
        self.midlayer = llama.LlamaDecoderLayer(self.config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(size, config.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            output_size = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * size, output_size, bias=False))
        self.norm = llama.LlamaRMSNorm(size, config.rms_norm_eps)
        self.lm_head = nn.Linear(size, len(vocabulary), bias=False)
        self.register_buffer("d2t", vocabulary - torch.arange(len(vocabulary)))
        self._rotary_emb = llama.LlamaRotaryEmbedding(config)
        self._vocabulary = vocabulary

    def forward(self, embeddings: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        layer = self.midlayer
        both = torch.cat((layer.input_layernorm(embeddings), layer.hidden_norm(hidden)), 1)[None]
        rope = self._rotary_emb(both, torch.arange(len(hidden))[None])
        hidden = hidden + layer.self_attn(both, rope, attention_mask=None)[0][0]
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))

    def loss(self, example: Example, token_loss: TokenLoss) -> torch.Tensor:
        """It learns a first draft from the model's hidden states, and a second from its own."""
        labels = torch.searchsorted(self._vocabulary, example.tokens)
        first = self(example.embeddings[1:-1], self.fc(example.aux_hidden[:-2]))
        second = self(example.embeddings[2:-1], first[:-1])
        logits = self.lm_head(self.norm(torch.cat((first, second))))
        return functional.cross_entropy(logits, torch.cat((labels[2:], labels[3:])))


class Medusa(nn.ModuleList):
    """Its heads share the model's LM head."""

    def __init__(self, config: transformers.LlamaConfig) -> None:
        size = config.hidden_size
        super().__init__(nn.ModuleList([nn.ModuleDict({"linear": nn.Linear(size, size)})]) for _ in range(MEDUSA_HEADS))

    def loss(self, example: Example, token_loss: TokenLoss) -> torch.Tensor:
        tokens, _, hidden, _ = example
        guesses = (hidden + functional.silu(block["linear"](hidden)) for [block] in self)
        return sum(token_loss(guessed[:-ahead], tokens[ahead:]) for ahead, guessed in enumerate(guesses, 2))


def generate_sequences(model: str, count: int, max_tokens: int) -> list[list[int]]:
    questions = itertools.islice(itertools.cycle(itertools.product(TOPICS, TASKS)), count)
    chats = [[{"role": "user", "content": f"{task} {topic}."}] for topic, task in questions]
    params = [SamplingParams(temperature=0.5, seed=seed, max_tokens=max_tokens) for seed in range(count)]
    return [result.prompt_token_ids + result.outputs[0].token_ids for result in LLM(model).chat(chats, params)]


def train(model: str | Path, sequences: list[list[int]], epochs: int, folder: Path) -> None:
    """Writes `folder`/eagle, `folder`/eagle3 and `folder`/medusa."""
    torch.manual_seed(0)
    target = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32").requires_grad_(False)
    body = target.model
    num_layers = len(body.layers)
    aux_layer_ids = [2, num_layers // 2, num_layers - 3] if num_layers > 6 else list(range(1, num_layers + 1))
    aux_outputs = []
    for layer_id in aux_layer_ids:
        body.layers[layer_id - 1].register_forward_hook(lambda layer, inputs, output: aux_outputs.append(output[0]))
    examples = []
    for tokens in map(torch.tensor, sequences):
        hidden = body(tokens[None]).last_hidden_state[0]
        examples.append(Example(tokens, body.embed_tokens(tokens), hidden, torch.cat(aux_outputs, 1)))
        aux_outputs.clear()
    # The loss covers only the tokens that occur, because the whole vocabulary would take ten times as long.
    seen = torch.tensor(sorted({token for sequence in sequences for token in sequence}))
    outputs = target.lm_head.weight[seen]

    def token_loss(hidden: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(hidden @ outputs.T, torch.searchsorted(seen, tokens))

    eagle = Eagle(target.config)
    medusa = Medusa(target.config)
    eagle3 = Eagle3(target.config, aux_layer_ids, seen)
    medusa_config = {"medusa_num_heads": MEDUSA_HEADS, "medusa_num_layers": 1}
    for heads, config, file in (
        (eagle, eagle.config.to_dict(), folder / "eagle/model.safetensors"),
        (eagle3, eagle3.config.to_dict(), folder / "eagle3/model.safetensors"),
        (medusa, medusa_config, folder / "medusa/medusa_lm_head.safetensors"),
    ):
        optimizer = torch.optim.AdamW(heads.parameters(), fused=True)
        rng = random.Random(0)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, epochs * len(examples))
        for example in (example for _ in range(epochs) for example in rng.sample(examples, len(examples))):
            heads.loss(example, token_loss).backward()
            nn.utils.clip_grad_norm_(heads.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file(heads.state_dict(), file)
        (file.parent / "config.json").write_text(json.dumps(config, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--num-completions", type=int, default=240)
    parser.add_argument("--epochs", type=int, default=4)
    given = parser.parse_args()
    train(given.model, generate_sequences(given.model, given.num_completions, 160), given.epochs, given.folder)
