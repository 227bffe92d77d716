"""Changes to a row of logits before a token is drawn.

Each is a function of the sequence's tokens and parameters alone, so none has state that a
preemption or a hand-off could lose.
"""

import numpy as np
import torch

from common_engine.scheduling.plan import Draw


def _bias(logits: torch.Tensor, draw: Draw) -> None:
    if bias := draw.params.logit_bias:
        logits[logits.new_tensor(list(bias), dtype=torch.long)] += logits.new_tensor(list(bias.values()))


def _repetition_penalty(logits: torch.Tensor, draw: Draw) -> None:
    if (penalty := draw.params.repetition_penalty) != 1:
        seen = torch.as_tensor(np.unique(draw.tokens), device=logits.device)
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)


def _presence_and_frequency_penalties(logits: torch.Tensor, draw: Draw) -> None:
    presence, frequency = draw.params.presence_penalty, draw.params.frequency_penalty
    if (presence or frequency) and len(draw.tokens) > draw.prompt_length:
        seen, counts = np.unique(draw.tokens[draw.prompt_length :], return_counts=True)
        logits[torch.as_tensor(seen, device=logits.device)] -= logits.new_tensor(presence + frequency * counts)


def _min_tokens(logits: torch.Tensor, draw: Draw) -> None:
    if len(draw.tokens) - draw.prompt_length < draw.params.min_tokens and draw.params.stop_token_ids:
        logits[draw.params.stop_token_ids] = -torch.inf


def _grammar(logits: torch.Tensor, draw: Draw) -> None:
    if draw.guide:
        bits = np.frombuffer(draw.guide.allowed(draw.tokens, draw.prompt_length), np.uint8)
        allowed = torch.from_numpy(np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)).to(
            logits.device
        )
        logits.masked_fill_(~allowed, -torch.inf)
        if draw.params.min_tokens and logits.max() == -torch.inf:
            logits.masked_fill_(allowed, 0)  # the grammar has ended, and overrules min_tokens


PROCESSORS = (_bias, _repetition_penalty, _presence_and_frequency_penalties, _min_tokens, _grammar)
