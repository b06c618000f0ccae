"""Kernels that torch has for CUDA alone, written with those that the CPU has too."""

import torch

LIBRARY = torch.library.Library("aten", "IMPL", "CUDA")


def kernel(function):
    LIBRARY.impl(function.__name__, function)
    return function


# nn.LSTM


@kernel
def _thnn_fused_lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    let_in, keep, new, let_out = gates.chunk(4, 1)
    let_in, keep, new, let_out = let_in.sigmoid(), keep.sigmoid(), new.tanh(), let_out.sigmoid()
    next_cell = keep * cell + let_in * new
    return let_out * next_cell.tanh(), next_cell, torch.cat([let_in, keep, new, let_out], 1)


@kernel
def _thnn_fused_lstm_cell_backward_impl(hidden_grad, cell_grad, cell, next_cell, gates, has_bias):
    let_in, keep, new, let_out = gates.chunk(4, 1)
    squashed = next_cell.tanh()
    hidden_grad = torch.zeros_like(cell) if hidden_grad is None else hidden_grad
    total = hidden_grad * let_out * (1 - squashed * squashed) + (0 if cell_grad is None else cell_grad)
    parts = [
        total * new * let_in * (1 - let_in),
        total * cell * keep * (1 - keep),
        total * let_in * (1 - new * new),
        hidden_grad * squashed * let_out * (1 - let_out),
    ]
    gates_grad = torch.cat(parts, 1)
    return gates_grad, total * keep, gates_grad.sum(0) if has_bias else None


# nn.BatchNorm: its usual operator does not declare that it updates the statistics, so they would not be copied back.


@kernel
def native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps):
    statistics = () if running_mean is None else (running_mean, running_var)
    return torch.ops.aten._native_batch_norm_legit(x, weight, bias, *statistics, training, momentum, eps)


# nn.SyncBatchNorm


def by_channel(tensor):
    return tensor.transpose(0, 1).flatten(1).float()


def spread(values, like):
    return values.view(-1, *[1] * (like.ndim - 2))


@kernel
def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(by_channel(x), 1, correction=0)
    return mean, (variance + eps).rsqrt()


@kernel
def batch_norm_gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


@kernel
def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    out = (x - spread(mean, x)) * spread(invstd, x)
    return (out if weight is None else out * spread(weight, x) + spread(bias, x)).to(x.dtype)


@kernel
def batch_norm_backward_reduce(grad, x, mean, invstd, weight, *wanted):
    plain = by_channel(grad).sum(1)
    centred = by_channel(grad * (x - spread(mean, x))).sum(1)
    return plain, centred, centred * invstd, plain.clone()


@kernel
def batch_norm_backward_elemt(grad, x, mean, invstd, weight, plain, centred, counts):
    total = counts.sum()
    out = grad - spread(plain / total, x) - (x - spread(mean, x)) * spread(invstd**2 * centred / total, x)
    return (out * spread(invstd if weight is None else invstd * weight, x)).to(x.dtype)
