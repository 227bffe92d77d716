"""Structured output: the grammars that constrain sampling, which llguidance enforces.

`builder` writes a request's grammar, with `lark` and `tool_calls`. `checker` test-compiles it in a child process with
resource limits. In the engine, `matcher` compiles it again and gives a bitmask of allowed tokens for each step.
"""
