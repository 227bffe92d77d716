"""Finds a model's files, without loading its weights and without torch.

`files` has `Checkpoint`, which is a local folder or one commit on the Hugging Face hub. `hub` downloads into the
hub's cache, and `commit_agreement` makes every process of a cluster use the same commit.
"""
