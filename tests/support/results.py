"""Answers in a form that can be compared bit for bit."""


def exact(result):
    """Each choice's tokens and logprobs, from an `LLM` result."""
    return [
        (output.token_ids, [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs])
        for output in result.outputs
    ]


def generate(llm, prompt, **params):
    from baton import SamplingParams

    return llm.generate([prompt], SamplingParams(**params), use_tqdm=False)[0]


def chosen(result):
    """Each choice's tokens, and the logprobs of just those tokens."""
    return [
        (tokens, [step[token] for token, step in zip(tokens, steps, strict=True)]) for tokens, steps in exact(result)
    ]


def undisturbed(llm, prompt, **params):
    """What a cluster must answer, in the form of `Api.answer`."""
    return chosen(generate(llm, prompt, logprobs=0, **params))
