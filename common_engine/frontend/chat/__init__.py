"""Turns a chat into a prompt with the model's chat template.

For each request, `renderer` has `messages` validate the conversation and `template` fit and render it. At start-up,
`probes` finds out what the template can render, and `format_detection` how the model writes reasoning and tool calls.
"""
