"""Turns pydantic's validation errors into request errors that name one field and say what is wrong with it."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from common_engine.support.errors import RequestError, brief

_EXPECTATION = "Input should be "


def explain_validation_error(error: ValidationError, value: Any, param: str = "") -> RequestError:
    """`value` is what was validated, and `param` is its place in the request, which is empty for the whole body."""
    problems = error.errors(include_url=False, include_input=False)
    described = [_describe(problem, value) for problem in problems]
    first_field = described[0][0][:1]
    # Each alternative of a union reports a problem. The one that got furthest is most likely the one that was meant.
    steps = max((steps for steps, _ in described if steps[: len(first_field)] == first_field), key=len)
    first, *others = dict.fromkeys(cause for other_steps, cause in described if other_steps == steps)
    cause = " or ".join([first, *(other.removeprefix(_EXPECTATION) for other in others)])
    path = (param + "".join(steps)).removeprefix(".")
    if not path:
        return RequestError(f"The body must be a JSON object. {cause}.")
    return RequestError(f"{path}: {cause}.", path)


def _describe(problem: ErrorDetails, value: Any) -> tuple[list[str], str]:
    """Returns the steps of the path to the field at fault, such as `[0]` and `.role`, and the cause."""
    steps = []
    # pydantic's location also names the alternatives of unions, so only the steps that the value has are kept.
    for step in problem["loc"]:
        if isinstance(step, int) and isinstance(value, list | tuple):
            steps.append(f"[{step}]")
            value = value[step]
        elif isinstance(value, Mapping) and step in value:
            steps.append(f".{step}")
            value = value[step]
    if problem["type"] == "missing":
        return [*steps, f".{problem['loc'][-1]}"], problem["msg"]
    if problem["type"] not in ("union_tag_invalid", "union_tag_not_found"):
        return steps, problem["msg"]
    context = problem["ctx"]
    # A discriminator is shown as a quoted field name, or else it is a function that looks at the whole object.
    if context["discriminator"].startswith("'"):
        steps.append("." + context["discriminator"].strip("'"))
    if "tag" not in context:
        return steps, "Field required"
    return steps, f"{_EXPECTATION}one of {context['expected_tags']}, not {brief(context['tag'])}"
