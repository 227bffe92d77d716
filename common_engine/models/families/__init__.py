"""The native families. The catalogue finds each by its file; docs/models.md shows how to add one."""
