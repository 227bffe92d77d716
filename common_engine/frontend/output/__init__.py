"""Turns output tokens into the text of a response.

`choice` has `ChoiceReader`, which takes one choice's tokens one at a time. It uses `detokenizer` for their text and
for stop strings, and `parser` to parse that text into reasoning, content and tool calls.
"""
