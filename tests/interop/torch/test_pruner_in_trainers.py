"""A `TorchPruner` under torch.compile, a gradient scaler and DistributedDataParallel, and with late checkpoints."""

import copy
import gc
import os
import pickle
import sys
from datetime import timedelta

import pytest

import workbench as wb
from tests.engines.torch.modules import F, bits, nn, placed, torch
from tests.optional import DEVICE
from tests.training import cases
from workbench.interop import TorchPruner

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # of the compiler
X = placed(torch.randn, 12, 32, 16, seed=9) * torch.logspace(-2, 1, 16, device=DEVICE)
Y = (X[..., -1] > X[..., -2]).long()
TWO_CUTS = wb.Linear(3, 6, 0.6, initial_sparsity=0.3, frequency=3)


def by_inputs_and_gradients(layer):
    return abs(layer.gradients) * layer.inputs.std(axis=0)


PRUNINGS = {
    "wanda": wb.Pruning(TWO_CUTS, criterion="wanda", allocation="uniform"),
    "taylor": wb.Pruning(TWO_CUTS, criterion="taylor", pattern=wb.Block(1, 2)),
    "own": wb.Pruning(TWO_CUTS, criterion=by_inputs_and_gradients, allocation="uniform"),
    "channel": wb.Pruning(TWO_CUTS, criterion="wanda", pattern="channel"),
    "regrow": wb.Pruning(wb.OneShot(0, 0.5), allocation="uniform", regrow=wb.Regrow(every=3, until_step=9)),
    "random": wb.Pruning(wb.OneShot(0, 0.5), criterion="random", regrow=wb.Regrow(every=3, until_step=9, by="random")),
}


def built(seed=0):
    return placed(lambda: nn.Sequential(nn.Sequential(nn.Linear(16, 24), nn.Tanh()), nn.Linear(24, 2)), seed=seed)


def sgd(module, **options):
    return torch.optim.SGD(module.parameters(), 0.05, momentum=0.5, **options)


def train(called, pruner, steps=range(8), rows=slice(None), optimizer=None):
    optimizer = optimizer or sgd(called)
    for step in steps:
        optimizer.zero_grad()
        F.cross_entropy(called(X[step, rows]), Y[step, rows]).backward()
        optimizer.step()
        pruner.step()
    return masks_of(pruner)


def masks_of(pruner):
    return {name: mask.tolist() for name, mask in pruner.masks.items()}


def plainly(pruning):
    module = built()
    return train(module, TorchPruner(module, pruning))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "name"),
    [*(("wrapper", name) for name in PRUNINGS), ("inner", "own"), ("used", "channel"), ("part", "channel")],
)
def test_compiled_code_gives_the_same_masks_and_runs_between_the_cuts(way, name):
    module, calls = built(), []

    def backend(graph, _):
        calls.append("compiled")
        return lambda *inputs: calls.append("ran") or graph(*inputs)

    torch.compiler.reset()
    called = module
    if way == "part":
        module[0] = torch.compile(module[0], backend=backend, fullgraph=True)
    elif way == "inner":
        called = torch.compile(lambda x: module(x), backend=backend, fullgraph=True)
    else:
        called = torch.compile(module, backend=backend, fullgraph=True)
    if way == "used":
        called(X[0])
    pruner = TorchPruner(module if way == "inner" else called, PRUNINGS[name])
    masks = train(called, pruner, optimizer=sgd(module))
    assert calls.count("compiled") == 1
    assert calls.count("ran") >= 4
    assert masks == plainly(PRUNINGS[name])


@pytest.mark.slow
def test_a_whole_step_may_be_compiled_with_the_pruner_hanging_on_the_optimizer():
    module = built()
    optimizer, pruner = sgd(module), TorchPruner(module, PRUNINGS["own"])
    optimizer.register_step_post_hook(lambda *_: pruner.step())

    @torch.compile(backend="eager")
    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(module(x), y).backward()
        optimizer.step()

    for x, y in zip(X[:8], Y[:8], strict=True):
        step(x, y)
    assert masks_of(pruner) == plainly(PRUNINGS["own"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["channel", "regrow"])
def test_a_module_that_holds_its_pruner_can_be_copied_just_before_a_cut(name):
    module = built()
    module.pruner = TorchPruner(module, PRUNINGS[name])
    train(module, module.pruner, range(2))
    for it in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module):
        train(it, it.pruner, range(2, 8))
        assert it.pruner.sparsity >= 0.5
        assert not it[0][0].weight[~it.pruner.masks["0.0.weight"]].any()


@pytest.mark.slow
def test_a_dropped_pruner_lets_compiled_code_run_again_and_leaves_no_hook():
    module, calls = built(), []
    called = torch.compile(lambda x: x + 1, backend=lambda graph, _: lambda *x: calls.append(1) or graph(*x))
    pruners = [TorchPruner(module, wb.Pruning(wb.OneShot(1, 0.5), criterion="wanda")) for _ in range(2)]
    assert b"workbench._" not in pickle.dumps(module)
    for expected in ([], [1]):
        del pruners[0]
        gc.collect()
        called(X[0])
        assert calls == expected
    assert not any(it._forward_hooks or it._load_state_dict_post_hooks for it in module.modules())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["0.0", "0._orig_mod.0", "module.0.0.weight", "_orig_mod.0"])
def test_names_and_states_are_the_same_with_and_without_wrappers(name):
    module, pruning = built(), wb.Pruning(wb.OneShot(0, 0.5), exclude=[name])
    module[0] = torch.compile(module[0], backend="eager")
    module[1] = nn.DataParallel(module[1])
    pruner, plain = TorchPruner(nn.DataParallel(module), pruning), TorchPruner(built(1), pruning)
    plain.load_state_dict(pruner.state_dict())
    assert list(pruner.masks) == ["1.weight"]
    assert masks_of(plain) == masks_of(pruner)


def scaled(pruning, overflows, *, hooked=False, **options):
    module, scaler = built(), torch.amp.GradScaler(X.device.type, 1024.0)
    optimizer, pruner, batch = sgd(module, **options), TorchPruner(module, pruning), 0
    if hooked:
        optimizer.register_step_post_hook(lambda *_: pruner.step())
    for step in range(8 + len(overflows) * hooked):
        loss = F.cross_entropy(module(X[batch] * (torch.inf if step in overflows else 1)), Y[batch])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
        batch += step not in overflows
        if not hooked:
            pruner.step()
    return pruner


@pytest.mark.parametrize("name", ["wanda", "taylor", "own", "regrow"])
def test_a_skipped_step_does_not_count_for_a_pruner_that_hangs_on_the_optimizer(name):
    assert masks_of(scaled(PRUNINGS[name], {2, 6}, hooked=True)) == plainly(PRUNINGS[name])


@pytest.mark.parametrize(
    ("criterion", "overflows", "sound_step"),
    [("taylor", {2}, 2), ("taylor", {1, 2, 3}, 2), (by_inputs_and_gradients, {2}, 2), ("wanda", {2}, 3)],
)
def test_a_cut_that_falls_on_an_overflow_goes_by_a_sound_batch(criterion, overflows, sound_step):
    pruning = wb.Pruning(wb.OneShot(3, 0.5), criterion=criterion, allocation="uniform")
    assert masks_of(scaled(pruning, overflows)) == plainly(pruning.replace(schedule=wb.OneShot(sound_step, 0.5)))


@pytest.mark.parametrize("fused", [False, True])
def test_a_criterion_sees_unscaled_gradients(fused):
    seen = []
    pruning = wb.Pruning(wb.OneShot(1, 0.5), criterion=lambda it: seen.append(it.gradients) or abs(it.weights))
    scaled(pruning, (), fused=fused)
    F.cross_entropy((module := built())(X[0]), Y[0]).backward()
    torch.testing.assert_close(torch.tensor(seen[1], device=DEVICE), module[1].weight.grad)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("is_pruned", [False, True])
@pytest.mark.parametrize(
    "pruning", [wb.Pruning(wb.OneShot(0, 0.7)), wb.Pruning(wb.OneShot(0, 0.5), pattern=wb.NM()), PRUNINGS["channel"]]
)
def test_weights_loaded_before_the_first_step_get_the_masks_of_a_pruner_built_after_them(pruning, is_pruned, assign):
    saved, module = built(), built(1)
    if is_pruned:
        train(saved, TorchPruner(saved, pruning))
    pruner = TorchPruner(module, pruning)
    module.load_state_dict(copy.deepcopy(saved.state_dict()), assign=assign)
    assert train(module, pruner) == train(saved, TorchPruner(saved, pruning))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
@pytest.mark.parametrize("name", ["regrow", "taylor", "channel"])
def test_a_whole_checkpoint_resumes_exactly_in_either_order(name, order):
    (module, optimizer, pruner), again = [(it, sgd(it), TorchPruner(it, PRUNINGS[name])) for it in (built(), built(1))]
    train(module, pruner, range(3), optimizer=optimizer)
    for at in order:
        again[at].load_state_dict(copy.deepcopy((module, optimizer, pruner)[at].state_dict()))
    for it in ((module, optimizer, pruner), again):
        train(it[0], it[2], range(3, 8), optimizer=it[1])
    assert bits(again[0]) == bits(module)


def test_later_on_rewound_weights_keep_the_masks_and_another_checkpoint_brings_its_own():
    module, other, pruning = built(), built(1), wb.Pruning(wb.OneShot(2, 0.6), allocation="uniform")
    pruner = TorchPruner(module, pruning)
    masks = train(module, pruner)
    module.load_state_dict(built().state_dict())
    assert train(module, pruner, [8]) == masks
    theirs = train(other, TorchPruner(other, pruning))
    module.load_state_dict(other.state_dict())
    assert train(module, pruner, [9]) == theirs != masks
    TorchPruner(other := built(2), wb.Pruning(wb.OneShot(0, 0.2)))
    module.load_state_dict(other.state_dict())
    train(module, pruner, [10])
    assert pruner.sparsity == pytest.approx(0.6, abs=0.01)


def test_a_pruner_that_is_only_read_leaves_loaded_weights_alone():
    module = built()
    pruner = TorchPruner(module, wb.Pruning(wb.OneShot(0, 0.5)))
    module.load_state_dict(built().state_dict())
    module(X[0]).sum().backward()
    assert pruner.sparsity == 0.5
    assert bits(module) == bits(built())


def one_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = torch.distributed.FileStore(f"{folder}/store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    results = {}
    for name, pruning in PRUNINGS.items():
        for way in ("before", "inner", "wrapper") if name in ("wanda", "random") else ["inner"]:
            module = built(rank)
            pruner = TorchPruner(module, pruning, seed=rank) if way == "before" else None
            parallel = nn.parallel.DistributedDataParallel(module)
            pruner = pruner or TorchPruner(module if way == "inner" else parallel, pruning, seed=rank)
            results[name, way] = train(parallel, pruner, rows=slice(rank, None, 2)), bits(module)
    if rank == 1:  # A module that is not wrapped waits for no other process.
        plainly(PRUNINGS["wanda"])
    torch.save(results, f"{folder}/{rank}")
    store.set(f"saved {rank}", "")
    store.wait([f"saved {1 - rank}"])
    os._exit(0)  # Tearing down Gloo's process group can hang.


@pytest.mark.slow
def test_all_ranks_get_the_masks_that_one_process_would_on_all_their_batches(tmp_path):
    script = """
import sys, torch, tests.optional
tests.optional.DEVICE = sys.argv[2]
import tests.engines.torch.modules
def one_rank(*arguments):
    from tests.interop.torch.test_pruner_in_trainers import one_rank  # A process that has used CUDA cannot fork.
    one_rank(*arguments)
torch.optim.SGD([torch.zeros(1)], 0.1)  # Its slow imports are then made once.
torch.set_num_threads(1)
torch.multiprocessing.start_processes(one_rank, (sys.argv[1],), nprocs=2, start_method="fork")
"""
    cases.output_of(script, str(tmp_path), DEVICE)
    first, second = (torch.load(tmp_path / name, weights_only=False) for name in "01")
    assert first == second
    for (name, way), (masks, _) in first.items():
        # That criterion sees the first rank's inputs, and those seeds give the first step other masks.
        if name != "own" and (name != "random" or way == "before"):
            assert masks == plainly(PRUNINGS[name])
