"""Turns text and chats into engine requests, and output tokens back into text. The router and `LLM` share it.

`input_processor` is the way in, and `output.choice` is the way out. Each sub-folder imports only those before it in
this order: `schema`, `tools`, `output`, `grammar`, `chat`. Nothing here needs torch.
"""
