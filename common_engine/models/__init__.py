"""The native models, one file for each architecture. docs/models.md shows how to add one."""
