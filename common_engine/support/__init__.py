"""Small utilities that every other folder may use, and that import none of them.

They cover errors, logs, tracing, sockets, digests, container limits, child processes with resource limits and the
watchdog. Nothing here needs torch.
"""
