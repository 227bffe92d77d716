"""Tool calling: a request's tool definitions, the formats in which models write calls, and the streaming parser.

A format is plain data in `formats`, and the one `parser` follows any of them. It reads values with `arguments`, types
them with `parameter_types`, and matches tags in streamed text with `markup`.
"""
