"""The work of the report's items. Each function runs in a process of its own, and yields the rows of a table."""
