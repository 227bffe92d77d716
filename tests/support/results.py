"""Puts outputs in a form that can be compared bit for bit, and measures them against transformers."""

from unittest import mock


def exact(result):
    """Returns each choice's tokens and all their top logprobs, from an `LLM` result."""
    return [
        (output.token_ids, [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs])
        for output in result.outputs
    ]


def generate(llm, prompt, **params):
    from baton import SamplingParams

    return llm.generate([prompt], SamplingParams(**params), use_tqdm=False)[0]


def chosen(result):
    """Returns each choice's tokens, and the logprobs of just those tokens."""
    return [
        (tokens, [step[token] for token, step in zip(tokens, steps, strict=True)]) for tokens, steps in exact(result)
    ]


def undisturbed(llm, prompt, **params):
    """Returns the output that a cluster must give for this request, whatever fails in it."""
    return chosen(generate(llm, prompt, logprobs=0, **params))


def errors_against(model, result):
    """Returns the absolute errors of a result's prompt and output logprobs, against a transformers model."""
    import torch

    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    with torch.no_grad():
        reference = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    steps = zip(result.prompt_logprobs[1:] + result.outputs[0].logprobs, reference, strict=True)
    return torch.stack([entry.logprob - row[token] for step, row in steps for token, entry in step.items()]).abs()


def logits_of(llm, prompt, max_tokens):
    """Returns the input tokens of an engine in this process, and the logits that it computed at each position."""
    import torch

    from common_engine.sampling.sampler import Sampler

    rows = []
    sample = Sampler.sample

    def recording(sampler, metadata, hidden):
        if len(hidden):
            # The row that is sampled comes first, though it is the sequence's last position.
            rows.append(sampler._compute_logits(hidden).roll(-len(metadata.rows), 0))
        return sample(sampler, metadata, hidden)

    with mock.patch.object(Sampler, "sample", recording):
        result = generate(llm, prompt, **scored(max_tokens))
    return torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids[:-1]]), torch.cat(rows)


def largest_logit_error(model, llm, prompt, max_tokens):
    """Returns the largest logit error against a transformers model, over the vocabulary and every position."""
    tokens, logits = logits_of(llm, prompt, max_tokens)
    return (logits - model(tokens).logits[0].detach()).abs().max()


def in_transformers(folder, **options):
    import torch
    import transformers

    options = {"dtype": torch.float32, "attn_implementation": "eager"} | options
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def scored(max_tokens, top=5):
    """Returns the sampling parameters of a request whose result `errors_against` can check."""
    return {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": top, "prompt_logprobs": top}
