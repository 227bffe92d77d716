"""The Transformers backend, which serves a model that has no native file by running transformers' own module."""
