"""Translates a JSON Schema into the subset that llguidance enforces, or says which keyword prevents that.

`translator` is the entry point. It uses `keywords` to validate values, `references` to resolve `$ref`, `patterns` to
rewrite regexes, and `overlap` to prove that the options of a `oneOf` exclude each other.
"""
