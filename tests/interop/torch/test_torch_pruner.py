import copy
import io
import pickle
import tracemalloc

import numpy as np
import pytest

import workbench as wb
from tests.engines.torch import modules
from tests.engines.torch.modules import CUBIC, Convolving, F, Sequences, Tied, nn, placed, torch
from tests.optional import DEVICE
from workbench import optim
from workbench._training.steps import Shuffle
from workbench.interop import TorchPruner


def batches(module, first, stop):
    x, y = modules.signals().train
    x, y = torch.tensor(x), torch.tensor(np.searchsorted(modules.signals().classes, y))
    x = x if isinstance(module, Sequences) else x.movedim(-1, 1).contiguous()
    return [(x[rows].to(DEVICE), y[rows].to(DEVICE)) for rows in Shuffle(320, 40, 0).batches(first, stop)]


def train(module, optimizer, pruner, first, stop):
    for x, y in batches(module, first, stop):
        optimizer.zero_grad()
        F.cross_entropy(module(x), y).backward()
        optimizer.step()
        pruner.step()


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.1, momentum=0.9, weight_decay=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"criterion": "random", "allocation": "erk", "exclude": ["conv"]},
        {"criterion": "lamp", "pattern": wb.Block(2, 2)},
        {"pattern": wb.NM(1, 4)},
        {"pattern": "channel"},
    ],
    ids=str,
)
def test_a_users_loop_gets_what_an_experiment_does(options):
    module, pruning = placed(Convolving), modules.CHANNELS.replace(**{"pattern": "unstructured"} | options)
    expected = modules.trained(module, pruning=pruning, optimizer=optim.SGD(0.1, momentum=0.9, weight_decay=0.01))
    pruner = TorchPruner(module, pruning)
    train(module, sgd(module), pruner, 0, 15)
    assert pruner.sparsity == expected.history["sparsity"].iloc[-1] > 0.45
    assert modules.zeros(module) == modules.zeros(expected.module)
    torch.testing.assert_close(module.state_dict(), expected.module.state_dict(), check_device=False)
    assert all(torch.equal(mask, module.get_parameter(name) != 0) for name, mask in pruner.masks.items())
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_each_step_trains_at_the_schedules_sparsity_and_no_weight_returns(dtype):
    module = placed(Sequences, dropout=0.0)
    keys, schedule = list(module.state_dict()), wb.Linear(0, 6, 0.8, initial_sparsity=0.2, frequency=2)
    pruner = TorchPruner(module, wb.Pruning(schedule, allocation="erk"))
    optimizer, seen = torch.optim.AdamW(module.to(dtype).parameters(), 0.1, weight_decay=0.1), []
    for step in range(9):
        weights = torch.cat([module.get_parameter(name).detach().ravel() for name in pruner.masks])
        seen.append(weights == 0)
        assert seen[-1].sum() == round(len(weights) * (0.2 + 0.2 * min(3, step // 2)))
        assert not weights[seen[-1]].signbit().any()
        for parameter in module.parameters():
            parameter.grad = placed(torch.rand_like, parameter, seed=step) + 1
        optimizer.step()
        pruner.step()
    assert (torch.stack(seen).int().diff(dim=0) >= 0).all()
    assert list(module.state_dict()) == keys
    assert repr(pruner) == "<TorchPruner at step 9, 80.0% pruned>"


@pytest.mark.slow
@pytest.mark.parametrize("pruner_first", [False, True])
@pytest.mark.parametrize(
    "options", [{"criterion": "wanda", "allocation": "erk"}, {"criterion": "taylor", "pattern": "channel"}], ids=str
)
def test_it_resumes_exactly_from_a_saved_state(options, pruner_first):
    pruning, module = modules.CHANNELS.replace(**{"pattern": "unstructured"} | options), placed(Convolving)
    module.hidden.weight.data[:2] = 0
    optimizer, pruner, file = sgd(module), TorchPruner(module, pruning), io.BytesIO()
    train(module, optimizer, pruner, 0, 9)
    torch.save([it.state_dict() for it in (module, optimizer, pruner)], file)
    train(module, optimizer, pruner, 9, 14)

    saved, again = torch.load(io.BytesIO(file.getvalue()), weights_only=True), placed(Convolving, seed=1)
    if not pruner_first:
        again.load_state_dict(saved[0])
    parts = again, sgd(again), TorchPruner(again, pruning)
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)
    train(*parts, 9, 14)
    assert modules.bits(again) == modules.bits(module)


def seen_by_criterion(module, call):
    seen = {}

    def criterion(layer):
        arrays = layer.inputs.reshape(-1, layer.inputs.shape[-1]), layer.gradients
        seen[layer.name] = [torch.tensor(array, device=DEVICE) for array in arrays]
        return np.abs(layer.weights)

    pruner = TorchPruner(module, wb.Pruning(wb.OneShot(1, 0.3), criterion=criterion))
    call().square().sum().backward()
    pruner.step()
    return seen


def test_a_criterion_gets_what_each_matrix_of_an_attention_reads():
    attention = placed(nn.MultiheadAttention, 4, 1)
    query, memory = placed(torch.randn, 3, 4), placed(torch.randn, 5, 4, seed=1)
    (w_q, w_k, w_v) = attention.in_proj_weight.detach().chunk(3)
    mixed = ((query @ w_q.T) @ (memory @ w_k.T).T / 2).softmax(1) @ (memory @ w_v.T)
    seen = seen_by_criterion(attention, lambda: attention(query, value=memory, key=memory)[0])
    torch.testing.assert_close(seen["out_proj"][0], mixed, rtol=1e-4, atol=0)
    assert torch.equal(seen["in_proj_weight"][0], torch.hstack([F.pad(query, (0, 0, 0, 2)), memory, memory]))
    assert torch.equal(seen["in_proj_weight"][1], attention.in_proj_weight.grad)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_criterion_gets_what_each_layer_of_a_recurrence_reads(kind):
    stack, lower, x = (
        placed(kind, 2, 3, 2, bidirectional=True),
        placed(kind, 2, 3, bidirectional=True),
        placed(torch.randn, 5, 2),
    )
    lower.load_state_dict(stack.state_dict(), strict=False)
    between, last = lower(x)[0].detach(), stack(x)[0].detach()
    seen = seen_by_criterion(stack, lambda: stack(nn.utils.rnn.pack_sequence([x]))[0].data)
    expected = {"ih_l0": x, "hh_l0_reverse": between[:, 3:], "ih_l1_reverse": between, "hh_l1": last[:, :3]}
    for name, values in expected.items():
        torch.testing.assert_close(seen[f"weight_{name}"][0], values, rtol=1e-7, atol=1e-6)


class Conv1D(nn.Module):
    """Hugging Face's linear layer, whose weights have their inputs first."""

    def __init__(self):
        super().__init__()
        self.nf, self.weight = 3, nn.Parameter(torch.randn(8, 3))

    def forward(self, x):
        return x @ self.weight


def test_wanda_weighs_by_all_the_batches_of_a_step_and_not_by_a_validation():
    layer, xs = placed(Conv1D), placed(torch.randn, 2, 6, 8) * torch.arange(1.0, 9, device=DEVICE)
    scores = (layer.weight.abs() * xs.reshape(-1, 8).norm(dim=0)[:, None]).detach().view(2, 4, 3)
    pruner = TorchPruner(layer, wb.Pruning(wb.OneShot(1, 0.5), criterion="wanda", pattern=wb.NM(2, 4)))
    with torch.no_grad():
        layer(1000 * torch.eye(8, device=DEVICE)[:1])
    for x in xs:
        layer(x).sum().backward()
        pickle.loads(pickle.dumps(copy.deepcopy(layer)))(1000 * torch.eye(8, device=DEVICE)[:1])
    pruner.step()
    assert torch.equal(layer.weight != 0, (scores > scores.median(dim=1, keepdim=True).values).view(8, 3))


@pytest.mark.parametrize("clear", ["not", "to None", "in place", "after an overflow"])
def test_taylor_gets_the_last_gradients_whatever_the_loop_has_done_with_them(clear):
    layer, x = placed(nn.Linear, 10, 1), placed(torch.randn, 10, seed=1)
    scores = (layer.weight * x).abs()
    pruner = TorchPruner(layer, wb.Pruning(wb.OneShot(1, 0.5), criterion="taylor"))
    if clear == "after an overflow":
        (layer(x) * torch.inf).backward()
        layer.zero_grad()
        pruner.step()
        assert pruner.sparsity == 0
    layer(x).backward()
    if clear in ("to None", "in place"):
        layer.zero_grad(set_to_none=clear == "to None")
    pruner.step()
    assert torch.equal(layer.weight != 0, scores > scores.median())


@pytest.mark.slow
def test_a_cut_of_many_weights_is_exact_and_needs_less_memory_than_two_more_copies_of_them():
    module = placed(lambda: nn.Sequential(nn.Linear(2000, 1500), nn.Conv2d(100, 100, 3)).requires_grad_())
    for layer in module:
        layer.weight.data = layer.weight.data.bfloat16().float()  # Many are equal.
    weights = torch.cat([module[0].weight.detach().ravel(), module[1].weight.detach().movedim(1, -1).ravel()])
    weights = weights.cpu().numpy()
    tracemalloc.start()
    TorchPruner(module, wb.Pruning(wb.OneShot(0, 0.7)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * weights.nbytes
    weights[np.argsort(-np.abs(weights), kind="stable")[round(0.3 * len(weights)) :]] = 0
    after = torch.cat([module[0].weight.detach().ravel(), module[1].weight.detach().movedim(1, -1).ravel()])
    np.testing.assert_array_equal(after.cpu(), weights)


def test_a_wrapped_module_goes_by_its_own_names():
    pruner = TorchPruner(nn.DataParallel(Tied()), wb.Pruning(CUBIC, exclude=["mix"]))
    assert list(pruner.masks) == ["embed.weight"]


def stepped(module, pruning, *inputs):
    pruner = TorchPruner(module, pruning)
    for x in inputs:
        module(x)
    pruner.step()


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: TorchPruner(Tied(), CUBIC), TypeError, r"must be a Pruning; write Pruning\(schedule\)"),
        (lambda: TorchPruner(Tied().parameters(), wb.Pruning(CUBIC)), TypeError, "must be a torch.nn.Module"),
        (lambda: TorchPruner(nn.ReLU(), wb.Pruning(CUBIC)), ValueError, "finds nothing to prune in ReLU"),
        (lambda: TorchPruner(Tied(), wb.Pruning(CUBIC, exclude=["fc"])), ValueError, "those are 'embed', 'mix'"),
        (lambda: stepped(Tied(), wb.Pruning(wb.OneShot(0, 0.5), criterion="wanda")), ValueError, "step 0 none has"),
        (lambda: stepped(Tied(), wb.Pruning(wb.OneShot(1, 0.5), criterion="taylor")), ValueError, "no backward pass"),
        (lambda: stepped(Tied(), wb.Pruning(wb.OneShot(0, 0.5), pattern="channel")), ValueError, "at step 0 no batch"),
        (lambda: stepped(Tied(), modules.CHANNELS), ValueError, "has not been called with a tensor"),
        (lambda: stepped(Sequences(), modules.CHANNELS, torch.ones(2, 8, 2)), ValueError, "from_torch can read"),
    ],
)
def test_what_it_cannot_do_is_refused_by_cause(act, error, message):
    with pytest.raises(error, match=message):
        act()


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    module, pruning = Convolving(), wb.Pruning(wb.OneShot(0, 0.3), allocation="uniform")
    pruner, before = TorchPruner(module, pruning), modules.bits(module)
    for state, message in [
        (module.state_dict(), r"what a TorchPruner's state_dict\(\) gave"),
        (TorchPruner(Convolving(hidden=5), pruning).state_dict(), r"\(5, 36\) for 'hidden.weight', but .* \(12, 36\)"),
        (TorchPruner(Tied(), pruning).state_dict(), "'embed.weight', but the module has no such parameter"),
        (TorchPruner(Convolving(), pruning.replace(exclude="up")).state_dict(), "only one prunes 'up'"),
    ]:
        with pytest.raises(ValueError, match=message):
            pruner.load_state_dict(state)
    pruner.step()
    assert modules.bits(module) == before


def test_it_warns_of_a_target_out_of_reach_and_of_a_layer_at_its_floor():
    with pytest.warns(UserWarning, match="unreachable with pattern NM"):
        TorchPruner(Tied(), wb.Pruning(CUBIC, pattern=wb.NM(2, 4)))
    with pytest.warns(UserWarning, match="Layer 'mix' is held at its floor of one weight"):
        TorchPruner(placed(Tied), wb.Pruning(wb.OneShot(0, 0.9)))
