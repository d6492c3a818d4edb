"""The MLP job in JAX at its best: jitted, buffers donated, data on the device, and the faster of two kinds of loop."""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax

import workbench as wb
from benchmarks.jobs import BATCH_SIZE, PEAK_RATE, WEIGHT_DECAY, Job, Outcome
from benchmarks.peers import common
from workbench import nn

_TRIAL_STEPS = 60


def train(job: Job, data: wb.Dataset, seed: int) -> Outcome:
    x, y, validation_x, validation_y = common.as_arrays(data)
    arrays = [jnp.asarray(a) for a in (x.reshape(len(x), -1), y, validation_x.reshape(-1, x[0].size), validation_y)]
    optimizer = optax.adamw(optax.cosine_decay_schedule(PEAK_RATE, job.total_steps), weight_decay=WEIGHT_DECAY)
    run = functools.partial(_train, optimizer=optimizer, arrays=arrays, seed=seed, room=job.total_steps)

    # Whether XLA's own loop beats a Python loop over one jitted step depends on the machine, so both are tried.
    trial = replace(job.warm_up(), batches=min(_TRIAL_STEPS, job.total_steps), frequency=4)
    loops = _loops(optimizer)
    for loop in loops:
        run(job.warm_up(), loop)
    return run(job, min(loops, key=lambda loop: run(trial, loop).seconds))


def _logits(params, x):
    *hidden, (weights, bias) = params
    for hidden_weights, hidden_bias in hidden:
        x = jax.nn.relu(x @ hidden_weights + hidden_bias)
    return x @ weights + bias


def _loss(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


@jax.jit
def _validate(params, x, y):
    logits = _logits(params, x)
    return _loss(logits, y), (logits.argmax(1) == y).mean()


def _masked(params, masks):
    return [(weights * mask, bias) for (weights, bias), mask in zip(params, masks, strict=True)]


@functools.partial(jax.jit, donate_argnums=0)
def _cut(params, threshold):
    masks = [(jnp.abs(weights) > threshold).astype(jnp.float32) for weights, _ in params]
    return _masked(params, masks), masks


def _loops(optimizer: optax.GradientTransformation) -> list[Callable]:
    """Two ways to take `count` steps. The state is (step, parameters, the optimizer's state)."""

    def step(state, masks, batches, x, y):
        index, params, moments = state
        rows = batches[index]
        gradients = jax.grad(lambda params: _loss(_logits(params, x[rows]), y[rows]))(params)
        updates, moments = optimizer.update(gradients, moments, params)
        params = optax.apply_updates(params, updates)
        return index + 1, params if masks is None else _masked(params, masks), moments

    jitted_step = jax.jit(step, donate_argnums=0)

    def in_python(state, count, *fixed):
        for _ in range(count):
            state = jitted_step(state, *fixed)
        return state

    def in_xla(state, count, *fixed):
        return jax.lax.fori_loop(0, count, lambda _, state: step(state, *fixed), state)

    return [in_python, jax.jit(in_xla, donate_argnums=0)]


def _train(job: Job, loop: Callable, *, optimizer, arrays: list, seed: int, room: int) -> Outcome:
    start = time.perf_counter()
    x, y, *validation = arrays
    rng = np.random.default_rng(seed)
    widths = [x.shape[1], *(layer.units for layer in job.model.layers if isinstance(layer, nn.Dense))]
    params = [
        tuple(jnp.asarray(rng.uniform(-1, 1, shape).astype("f4") / inputs**0.5) for shape in ((inputs, units), units))
        for inputs, units in itertools.pairwise(widths)
    ]
    # The trials' table of batches has the job's shape, so that the job compiles nothing new.
    batches = jnp.asarray(np.resize(common.shuffled_batches(job, len(x), seed), (room, BATCH_SIZE)))
    index, moments, masks, cuts = jnp.int32(0), optimizer.init(params), None, job.cuts()

    for first, last in itertools.pairwise(sorted({*cuts, *range(0, job.total_steps + 1, job.batches)})):
        if cuts.get(first):
            params, masks = _cut(params, common.magnitude_threshold([np.array(w) for w, _ in params], cuts[first]))
        index, params, moments = loop((index, params, moments), last - first, masks, batches, x, y)
        if last % job.batches == 0:
            _, accuracy = map(float, _validate(params, *validation))
    return Outcome(time.perf_counter() - start, accuracy, common.sparsity_of([np.array(w) for w, _ in params]))
