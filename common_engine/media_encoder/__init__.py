"""Turns images and audio into the embeddings that take the place of their placeholder tokens."""
