"""Anthropic's Messages API."""

from router.api.anthropic.messages import CountTokensBody, MessagesBody, count_tokens, prepare_message
from router.api.anthropic.reply import error_body
from router.api.interface import ConversionRoute, Dialect, InferenceRoute, KeyHeader

DIALECT = Dialect(
    key_headers=[KeyHeader("x-api-key"), KeyHeader("Authorization", scheme="Bearer")],
    error_body=error_body,
    post_routes=[
        InferenceRoute("/v1/messages", MessagesBody, prepare_message),
        ConversionRoute("/v1/messages/count_tokens", CountTokensBody, count_tokens),
    ],
)
