"""Drafters for the tiny model, and a way to make an engine use every draft that it is offered."""

import contextlib
import shutil

import safetensors.torch
import torch

from common_engine.scheduler.step_time import StepTime
from common_engine.scheduler.step_timer import StepTimeFit
from common_engine.speculation import draft_lengths
from common_engine.speculation.autoregressive import AutoregressiveDrafter
from common_engine.speculation.medusa import MedusaDrafter
from tests.support.same_tokens import together

KINDS = ("ngram", "draft", "eagle", "eagle3", "medusa")


@contextlib.contextmanager
def one_thread():
    """Several of torch's threads would wait for those of the tests beside them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
def train(*arguments):
    from benchmarks import train_heads

    train_heads.train(*arguments)


def save_drafters(model, llm, folder):
    """The draft model is the model with noise. The heads have learnt the outputs of `same_tokens`, in part."""
    shutil.copytree(model, folder / "draft")
    torch.manual_seed(0)
    weights = safetensors.torch.load_file(model / "model.safetensors")
    noisy = {name: weight + 0.01 * torch.randn_like(weight) for name, weight in weights.items()}
    safetensors.torch.save_file(noisy, folder / "draft/model.safetensors")
    sequences = [each.prompt_token_ids + output.token_ids for each in together(llm) for output in each.outputs]
    train(model, sequences, 60, folder)
    return {
        kind: {"speculative": kind} | ({} if kind == "ngram" else {"speculative_model": str(folder / kind)})
        for kind in KINDS
    }


def draft_regardless(set_attribute=setattr):
    """A tiny model's steps are all overhead, and their times say nothing."""
    set_attribute(StepTimeFit, "solve", lambda fit: StepTime(base=1e-3, per_token=2e-5))
    for drafter in (AutoregressiveDrafter, MedusaDrafter):
        set_attribute(drafter, "step_time", StepTime())
    set_attribute(draft_lengths._KindStats, "rate", 1.0)
