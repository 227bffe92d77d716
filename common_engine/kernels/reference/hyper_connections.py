"""The weights of hyper-connections, and the mixing of their residual streams, in plain torch."""

import torch


def hyper_connection_weights(logits: torch.Tensor, num_streams: int, num_iterations: int, eps: float) -> torch.Tensor:
    pre, post, matrix = logits.tensor_split((num_streams, 2 * num_streams), dim=1)
    matrix = matrix.unflatten(1, (num_streams, num_streams)).softmax(dim=2) + eps
    for iteration in range(num_iterations):
        # In the first iteration, the softmax has normalised the rows already.
        if iteration:
            matrix /= matrix.sum(dim=2, keepdim=True) + eps
        matrix /= matrix.sum(dim=1, keepdim=True) + eps
    return torch.cat((pre.sigmoid() + eps, 2 * post.sigmoid(), matrix.flatten(1)), dim=1)


def mix_streams(
    x: torch.Tensor, weights: torch.Tensor, hidden_size: int, *, residual: torch.Tensor | None = None
) -> torch.Tensor:
    streams = x.unflatten(1, (-1, hidden_size))
    out = (weights.unflatten(1, (streams.shape[1], -1)).mT @ streams).flatten(1)
    return out if residual is None else residual.add_(out)
