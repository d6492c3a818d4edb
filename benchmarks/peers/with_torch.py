"""PyTorch at its best: fused AdamW, channels-last, masks multiplied in place, subnormals flushed, no DataLoader."""

import functools
import time

import numpy as np
import torch
from torch.nn import functional

import workbench as wb
from benchmarks.jobs import WEIGHT_DECAY, Job, Outcome
from benchmarks.peers import common
from benchmarks.peers.torch_models import CHANNELS_LAST, torch_model
from benchmarks.timing import median_seconds
from workbench import nn

_VALIDATION_BATCH = 250  # Activations of this many images stay in the cache.


def train(job: Job, data: wb.Dataset, seed: int) -> Outcome:
    torch.set_flush_denormal(True)  # Before its threads start, so that they inherit it.
    tensors = [torch.from_numpy(array) for array in common.as_arrays(data)]
    _train(job.warm_up(), seed, *tensors)
    return _train(job, seed, *tensors)


def _train(job: Job, seed: int, x: torch.Tensor, y: torch.Tensor, *validation: torch.Tensor) -> Outcome:
    start = time.perf_counter()
    torch.manual_seed(seed)
    model = torch_model(job.model.layers, tuple(x.shape[1:])).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    weights = [parameter.data for parameter in model.parameters() if parameter.dim() > 1]
    weight_views = [layer.numpy() for layer in weights]
    batches = torch.from_numpy(common.shuffled_batches(job, len(x), seed))
    cuts, masks = job.cuts(), None

    for step, rate in enumerate(common.cosine_rates(job).tolist()):
        if cuts.get(step):
            threshold = common.magnitude_threshold(weight_views, cuts[step])
            masks = [(layer.abs() > threshold).float() for layer in weights]
            torch._foreach_mul_(weights, masks)
        optimizer.param_groups[0]["lr"] = rate
        rows = batches[step]
        _step(model, optimizer, x.index_select(0, rows).movedim(-1, 1), y.index_select(0, rows))
        if masks:
            torch._foreach_mul_(weights, masks)
        if (step + 1) % job.batches == 0:
            _, accuracy = _validate(model, *validation)
    return Outcome(time.perf_counter() - start, accuracy, common.sparsity_of(weight_views))


def _step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor, y: torch.Tensor) -> None:
    functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()


@torch.inference_mode()
def _validate(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> tuple[float, float]:
    logits = torch.cat([model(part.movedim(-1, 1)) for part in x.split(_VALIDATION_BATCH)])
    return functional.cross_entropy(logits, y).item(), (logits.argmax(1) == y).float().mean().item()


def step_seconds(model: nn.Sequential, shape: tuple[int, ...], batch_size: int, budget: float) -> float:
    """One dense training step on a batch that is already in place, in the faster memory layout."""
    torch.set_flush_denormal(True)
    x = torch.rand(batch_size, *shape).movedim(-1, 1)
    y = torch.from_numpy(np.arange(batch_size) % model.output_shape(shape)[0])
    times = []
    for layout in {torch.contiguous_format, CHANNELS_LAST.get(len(shape) - 1, torch.contiguous_format)}:
        module = torch_model(model.layers, shape).to(memory_format=layout)
        optimizer = torch.optim.AdamW(module.parameters(), fused=True)
        step = functools.partial(_step, module, optimizer, x.clone(memory_format=layout), y)
        step()  # The first makes the optimizer's state.
        times.append(median_seconds(step, budget))
    return min(times)


def pooling_seconds(
    array: np.ndarray, kind: str, sizes: tuple[int, ...], with_indices: bool, budget: float
) -> tuple[float, float]:
    """Forward and backward, each in whichever memory layout is faster for it."""
    x = torch.from_numpy(array).movedim(-1, 1)
    layouts = [(x.contiguous(), sizes), (x, sizes)]
    if x.dim() == 3:  # PyTorch has no channels-last kernels for signals, but takes one as an image of height 1.
        heights = (1,) if kind == "adaptive" else (1, 1, 0)
        layouts[1] = x.unsqueeze(2).contiguous(memory_format=torch.channels_last), zip(heights, sizes, strict=True)

    forward, backward = [], []
    for tensor, window in layouts:
        name = {"max": "MaxPool", "average": "AvgPool", "adaptive": "AdaptiveAvgPool"}[kind]
        pool = getattr(torch.nn, f"{name}{tensor.dim() - 2}d")(*window)
        leaf = tensor.detach().requires_grad_()
        y = pool(leaf)
        gradient = functools.partial(torch.autograd.grad, y, leaf, y.detach().clone(), retain_graph=True)
        backward.append(median_seconds(gradient, budget))
        pool.return_indices = with_indices
        forward.append(median_seconds(functools.partial(pool, tensor), budget))
    return min(forward), min(backward)
