"""The parallel layers that models are built from. Each reads its own weights as it is constructed.

They are plain classes and not `torch.nn.Module`s, because their weights are in the kernels' own layouts and a module's
call is slower. Activations are contiguous float32, with one row for each token of the batch.
"""
