"""What a `TorchModel` computes, against the native engine and against plain PyTorch loops."""

import copy
import threading

import numpy as np
import pytest

import workbench as wb
from tests.engines.torch import modules
from tests.engines.torch.modules import CUBIC, Calling, Convolving, F, Sequences, Tied, nn, seeded, torch, trained
from workbench import optim
from workbench._engines.torch.module_info import ModuleInfo
from workbench._engines.torch.session import TorchSession
from workbench._pruning.policy import Edit
from workbench._runs.experiment import setup_of
from workbench._training.steps import Shuffle

parametrizations, prune = torch.nn.utils.parametrizations, pytest.importorskip("torch.nn.utils.prune")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
pytestmark = pytest.mark.filterwarnings("ignore:`torch.cpu.amp.autocast")  # Older checkpointing warns of itself.


def on_both_engines(module, until_step=None, **changes):
    ours = modules.experiment(module, **changes)
    native = ours.replace(model=wb.interop.from_torch(module, (8, 2)))
    runs = [it.run(progress=False, until_step=until_step) for it in (ours, native)]
    return runs, (runs[0].module, wb.interop.to_torch(runs[1].network, into=copy.deepcopy(module)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"criterion": "lamp", "min_density": 0.2},
        {"criterion": "taylor", "allocation": "uniform"},
        {"criterion": "wanda", "allocation": "erk"},
        {"criterion": lambda layer: np.abs(layer.gradients) * layer.inputs.std(), "exclude": ["head"]},
        {"pattern": wb.Block(2, 4), "allocation": {"hidden": 0.5}},
        {"pattern": wb.NM(2, 4)},
        {"pattern": "channel"},
        {"pattern": "channel", "criterion": "taylor", "multiple_of": 2},
    ],
)
@pytest.mark.filterwarnings("ignore:The target of")
def test_both_engines_make_the_same_cuts_and_meet_the_same_losses(options):
    pruning = wb.Pruning(wb.Linear(3, 9, 0.45, initial_sparsity=0.3, frequency=6), **options)
    runs, (ours, theirs) = on_both_engines(seeded(Convolving), 11, pruning=pruning, optimizer=optim.SGD(0.1))
    assert runs[0].trace["sparsity"].iloc[-1] > 0.35
    assert modules.zeros(ours) == modules.zeros(theirs)
    np.testing.assert_allclose(runs[0].trace, runs[1].trace, rtol=1e-5)
    np.testing.assert_allclose(runs[0].history["val_loss"], runs[1].history["val_loss"], rtol=1e-5)
    torch.testing.assert_close(*({k: v for k, v in it.state_dict().items() if v.dim()} for it in (ours, theirs)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optim.SGD(optim.Cosine(0.1), momentum=0.9, weight_decay=0.01),
        optim.AdamW(0.01, betas=(0.8, 0.9), weight_decay=0.1),
        optim.RMSProp(0.002),
        optim.AdaGrad(0.02),
    ],
    ids=repr,
)
def test_every_optimizer_steps_as_the_native_one_does(optimizer):
    runs, _ = on_both_engines(seeded(Convolving), optimizer=optimizer, frozen=["norm", "conv"])
    np.testing.assert_allclose(runs[0].trace, runs[1].trace, rtol=1e-4)
    for layer in ("norm", "conv"):
        assert modules.bits(getattr(runs[0].module, layer)) == modules.bits(getattr(seeded(Convolving), layer))


def test_a_transformer_and_an_lstm_train_as_in_a_plain_loop_with_pytorchs_own_pruning():
    module, (x, y) = seeded(Sequences, dropout=0.0), modules.signals().train
    rule = optim.SGD(0.3, momentum=0.5, weight_decay=0.01)
    run = trained(module, pruning=wb.Pruning(wb.OneShot(5, 0.4)), optimizer=rule)

    x, y = torch.tensor(x), torch.tensor(np.searchsorted(modules.signals().classes, y))
    optimizer = torch.optim.SGD(module.parameters(), 0.3, momentum=0.5, weight_decay=0.01)
    weights, masks, losses = [it for name, it in module.named_parameters() if it.dim() > 1 and name != "places"], [], []
    for step, rows in enumerate(Shuffle(320, 40, 0).batches(0, 15)):
        if step == 5:
            pooled = torch.cat([it.detach().ravel() for it in weights])
            kept = prune.L1Unstructured(0.4).compute_mask(pooled, torch.ones_like(pooled))
            masks = [
                mask.view_as(it) for mask, it in zip(kept.split([it.numel() for it in weights]), weights, strict=True)
            ]
        for weight, mask in zip(weights, masks, strict=False):
            weight.data *= mask
        optimizer.zero_grad()
        (loss := F.cross_entropy(module(x[rows]), y[rows])).backward()
        optimizer.step()
        losses.append(loss.item())
    for weight, mask in zip(weights, masks, strict=True):
        weight.data *= mask

    np.testing.assert_allclose(run.trace["loss"], losses, rtol=1e-5)
    assert modules.zeros(run.module) == modules.zeros(module)
    assert {"block.self_attn.in_proj_weight", "block.self_attn.out_proj", "lstm.weight_hh_l1_reverse"} < set(
        run.layer_history["layer"]
    )


@pytest.mark.slow
def test_a_bidirectional_lstm_keeps_its_accuracy_at_80_percent():
    from benchmarks.modules import BidirectionalLSTM, vowel_accuracies

    dense, pruned = vowel_accuracies(BidirectionalLSTM, seed=0)
    assert dense > 94
    assert pruned > dense - 2


class Checkpointed(Convolving):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Noisy(Convolving):
    def forward(self, x):
        x = F.rrelu(x + torch.randn_like(x) / 10 + torch.rand(x.shape).to(x), training=self.training)
        return super().forward(x[:, torch.randperm(2)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Sequences, Checkpointed, Noisy])
def test_pauses_files_and_branches_leave_the_bits_of_a_module_that_draws_random_numbers(kind, tmp_path):
    module = seeded(kind, dropout=0.3)
    before, generator = modules.bits(module), torch.get_rng_state()
    experiment = modules.experiment(module, pruning=wb.Pruning(CUBIC, criterion="taylor"))
    whole = experiment.run(progress=False)

    experiment.run(progress=False, until_step=3).resume(progress=False, until_step=8).save(tmp_path / "run")
    another = modules.model_of(seeded(kind, dropout=0.3, seed=1))
    loaded = wb.load_run(tmp_path / "run", experiment.data, model=another)
    assert modules.result(loaded.resume(progress=False, background=True).wait()) == modules.result(whole)

    dense = loaded.branch(None, progress=False)
    branch = dense.branch(experiment.pruning, progress=False)
    assert (dense.reused_steps, branch.reused_steps) == (0, 5)
    assert modules.result(branch) == modules.result(whole)
    assert modules.bits(module) == before
    assert module.training
    assert all(parameter.grad is None for parameter in module.parameters())
    assert torch.equal(torch.get_rng_state(), generator)


def test_dropout_follows_the_seed_and_the_step_and_checkpointing_changes_no_gradient():
    x, y = (part[:40] for part in modules.signals().train)
    same_rows = wb.Dataset(np.tile(x[:1], (40, 1, 1)), np.zeros(40), validation=(x, y == "low"), task="regression")
    still = {"optimizer": optim.SGD(0.0), "pruning": None}
    losses = [trained(seeded(Calling, nn.Dropout(), 1), same_rows, seed=seed, **still).trace["loss"] for seed in (0, 1)]
    assert losses[0].nunique() > 3
    assert not losses[0].equals(losses[1])
    plain, again = (trained(seeded(kind, dropout=0.3)).trace["loss"] for kind in (Convolving, Checkpointed))
    np.testing.assert_allclose(plain, again, rtol=1e-6)


def test_another_thread_may_draw_random_numbers_and_import_a_module_in_the_middle_of_a_pass():
    midway, go_on, waits = threading.Event(), threading.Event(), []

    def pause(x):
        if waits and waits.pop():
            midway.set()
            go_on.wait(60)
        return x

    class Releasing(nn.Linear):
        def forward(self, x):
            go_on.set()
            run.wait()
            return F.linear(x, self.weight)

    module = seeded(Calling, nn.Sequential(nn.Dropout(), seeded(Calling, pause), nn.Dropout()), 16)
    expected, other = modules.result(trained(module)), seeded(Releasing, 2, 2, bias=False)
    experiment = modules.experiment(module)
    with torch.random.fork_rng():
        torch.manual_seed(7)
        waits.append(True)
        run = experiment.run(progress=False, background=True)
        assert midway.wait(60)
        drawn = torch.rand(3)
        wb.interop.from_torch(other, (2,))
        assert modules.result(run) == expected
        assert torch.equal(torch.cat([drawn, torch.rand(3)]), seeded(torch.rand, 6, seed=7))


def test_a_tied_or_twice_called_weight_counts_once_and_goes_by_each_of_its_names():
    model = modules.model_of(seeded(Tied), input_dtype=torch.int64)
    run = trained(model, modules.tokens(), pruning=wb.Pruning(wb.OneShot(2, 0.75), criterion="wanda"))
    module = run.module
    assert list(run.layer_history["layer"][:2]) == ["embed", "mix"]
    assert module.head.weight is module.embed.weight
    assert int((module.embed.weight != 0).sum() + (module.mix.weight != 0).sum()) == (60 + 36) // 4
    assert trained(model, modules.tokens(), pruning=wb.Pruning(CUBIC, exclude=["head"])).module.embed.weight.all()
    with pytest.raises(ValueError, match="different densities to 'embed', 'head', which are tied"):
        modules.experiment(model, modules.tokens(), pruning=wb.Pruning(CUBIC, allocation={"embed": 1, "head": 2}))


def test_a_name_stands_for_all_that_lies_under_it_and_fixed_parameters_stay():
    module = seeded(Sequences)
    module.embed.requires_grad_(False)
    pruning = wb.Pruning(CUBIC, exclude=["lstm", "embed"], allocation={"block": 2, "block.linear1.weight": 0.5})
    run = trained(module, pruning=pruning, frozen=["block.self_attn", "places"])
    density = 1 - run.layer_history.groupby("layer")["sparsity"].last()
    assert density.filter(regex="lstm|self_attn").tolist() == [1] * 10
    assert density["block.linear2"] == pytest.approx(4 * density["block.linear1"], abs=0.02)
    before, after = modules.bits(module), modules.bits(run.module)
    unchanged = {name for name in before if before[name] == after[name]}
    assert unchanged == {name for name in before if name.startswith(("embed", "block.self_attn", "places"))}
    assert [it.requires_grad for it in run.module.parameters()] == [it.requires_grad for it in module.parameters()]


def test_the_trained_module_is_a_plain_copy_of_the_users_class_and_scores_what_the_run_says():
    run, (x, y) = (
        trained(seeded(Convolving, dropout=0.2), pruning=wb.Pruning(CUBIC, criterion="wanda")),
        modules.signals().validation,
    )
    module = run.module
    assert type(module) is Convolving
    assert not any(it.training or it._forward_hooks or it._forward_pre_hooks for it in module.modules())
    assert not any(torch.signbit(it[it == 0]).any() for it in module.parameters())
    with torch.no_grad():
        logits, labels = module(torch.tensor(x).movedim(-1, 1)), torch.tensor(np.searchsorted(run.network.classes, y))
        module.head.weight.zero_()
    expected = [F.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).double().mean().item()]
    assert run.evaluate(x, y).tolist() == pytest.approx(expected)
    assert run.history[["val_loss", "val_accuracy"]].iloc[-1].tolist() == pytest.approx(expected)
    np.testing.assert_allclose(run.network.predict(x), logits, atol=1e-5)


def test_a_network_takes_the_datas_own_axes_if_the_module_does():
    module = seeded(lambda: nn.Sequential(nn.Linear(2, 6), nn.ReLU(), nn.Flatten(), nn.Linear(48, 3)))
    run = trained(modules.model_of(module, channels_first=False), pruning=wb.Pruning(CUBIC, pattern="channel"))
    x = modules.signals().validation[0]
    np.testing.assert_allclose(run.network.compact().predict(x), run.module(torch.tensor(x)).detach(), atol=1e-5)
    assert (run.module[0].weight == 0).all(1).sum() == (run.module[0].bias == 0).sum() == 4


def test_the_module_of_a_native_run_is_its_network_exported():
    run = modules.cases.experiment().run(progress=False, until_step=20)
    assert modules.bits(run.module) == modules.bits(wb.interop.to_torch(run.network))


@pytest.mark.parametrize(
    ("finish", "outputs", "task"),
    [
        (nn.Softmax(1), 3, "three"),
        (nn.LogSoftmax(1), 3, "three"),
        (nn.Sigmoid(), 3, "three"),
        (nn.Sigmoid(), 1, "two"),
        (nn.Identity(), 2, "values"),
    ],
    ids=str,
)
def test_heads_and_regressions_have_the_native_engines_losses(finish, outputs, task):
    x, y = modules.signals().train
    data = wb.Dataset(x, {"three": y, "two": y == "low", "values": x[:, 0]}[task])
    runs, _ = on_both_engines(seeded(Calling, finish, outputs), data=data)
    scores = [run.history[["loss", "val_loss", "val_accuracy"]] for run in runs]
    np.testing.assert_allclose(*scores, rtol=1e-4)


def test_a_squeezed_output_is_one_target_even_for_one_sample():
    x = modules.signals().train[0]
    data = wb.Dataset(x, x[:, 0, 0])
    squeezed, plain = (trained(seeded(Calling, finish, 1), data) for finish in (torch.squeeze, nn.Identity()))
    assert modules.result(squeezed) == modules.result(plain)
    assert squeezed.evaluate(x[:1], x[:1, 0, 0]).equals(plain.evaluate(x[:1], x[:1, 0, 0]))


class Viewing(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x).view(len(x), -1))


class ByLayout(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        return self[1]((x if x.is_contiguous() else x.movedim(1, -1)).flatten(1))


@pytest.mark.parametrize("kind", [nn.Sequential, Viewing, ByLayout])
def test_pixels_are_scaled_and_kept_channels_last_only_where_that_changes_nothing(kind):
    x = np.random.default_rng(0).integers(0, 256, (60, 4, 5, 2), np.uint8)
    flatten = [nn.Flatten()] * (kind is nn.Sequential)
    module = seeded(lambda: kind(nn.Conv2d(2, 3, 3), *flatten, nn.Linear(18, 2)))
    run = trained(module, data := wb.Dataset(x, x[:, 0, 0, 0] > 128))
    assert setup_of(run.experiment).backend.module_traits().channels_last == (kind is nn.Sequential)
    x, y = (torch.tensor(part) for part in data.validation)
    loss = F.cross_entropy(run.module(x.movedim(-1, 1).contiguous() / 255), y.long())
    assert run.history["val_loss"].iloc[-1] == pytest.approx(loss.item(), rel=1e-5)
    assert run.module[0].weight.is_contiguous()


def test_maps_come_channels_first_and_are_compared_channels_last():
    x = modules.signals().train[0]
    data = wb.Dataset(x, np.dstack([x, -x[..., :1]]))
    runs, _ = on_both_engines(seeded(lambda: nn.Sequential(nn.Conv1d(2, 3, 3, padding=1))), data=data)
    np.testing.assert_allclose(runs[0].trace, runs[1].trace, rtol=1e-4)


def test_zeros_stay_pruned_unless_they_are_all_that_a_layer_has():
    module = seeded(Convolving)
    prune.l1_unstructured(module.hidden, "weight", 0.5)
    nn.init.zeros_(module.head.weight)
    after = trained(module, pruning=None).module
    assert torch.equal(after.hidden.weight != 0, module.hidden.weight_mask.bool())
    assert after.head.weight.all()
    assert prune.is_pruned(module)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("norm", [parametrizations.weight_norm, torch.nn.utils.weight_norm])
def test_a_weight_norm_is_multiplied_in_and_the_users_module_keeps_its_own(norm):
    module = seeded(Convolving)
    norm(module.hidden)
    weights = module.hidden.weight.detach().clone()
    with pytest.warns(UserWarning, match="weight norm of 'hidden' is multiplied in"):
        experiment = modules.experiment(module)
    assert torch.equal(experiment.run(progress=False, until_step=0).module.hidden.weight, weights)
    assert torch.equal(module.hidden.weight, weights)
    seeded(Convolving).load_state_dict((after := experiment.run(progress=False).module).state_dict())
    assert not after.hidden.weight.all()


def test_weights_that_cannot_be_pruned_are_named():
    module = seeded(Convolving)
    seeded(parametrizations.spectral_norm, module.head)
    with pytest.warns(UserWarning, match="36 values of 'head.parametrizations.weight.original' stay dense"):
        trained(module)


def test_it_trains_whatever_the_caller_has_switched_off():
    with torch.inference_mode():
        inside = trained(seeded(Convolving).eval())
        module = inside.module
    assert modules.bits(module) == modules.bits(trained(seeded(Convolving)).module)


def test_a_revived_weight_starts_from_zero_with_no_momentum():
    setup = setup_of(modules.experiment(seeded(Convolving), optimizer=optim.SGD(1.0, momentum=0.9)))
    session, batches = setup.open_session(setup.backend.initial_state(), None), np.arange(80).reshape(2, 40)
    session.apply(Edit({"head": np.eye(3, 12, dtype=bool)}))
    session.train(0, batches[:1], np.ones(1))
    session.apply(Edit({"head": np.ones((3, 12), bool)}, values={("head", wb.Buffer.BIAS): np.float32([1, 2, 3])}))
    assert session.export().params["head.bias"][wb.Buffer.WEIGHTS].tolist() == [1, 2, 3]
    gradients = session.probe(1, batches[1])["head"].gradients
    session.train(1, batches[1:], np.ones(1))
    revived = ~np.eye(3, 12, dtype=bool)
    np.testing.assert_allclose(session.weights()["head"][0][revived], -gradients[revived], rtol=1e-6)


@pytest.mark.parametrize("optimizer", [optim.AdamW(), optim.SGD(0.1, momentum=0.9), optim.RMSProp(0.1)], ids=repr)
def test_a_step_keeps_all_on_the_device_and_never_reads_from_it(optimizer):
    """PyTorch's "meta" device has no values: it refuses a read, and an operand that is on the CPU."""
    loss = wb.Loss(class_weight="balanced", teacher=modules.model_of(seeded(Convolving, seed=1)))
    run = modules.experiment(seeded(Convolving), optimizer=optimizer, loss=loss).run(progress=False, until_step=8)
    setup, state = run._record.setup, run._record.latest.state
    module_info = ModuleInfo(**vars(setup.backend.info) | {"device": "meta"})
    options = {"samples": setup.data._train_samples, "rule": optimizer._rule(), "seed": 0, "frozen": ()}
    session = TorchSession(module_info, setup.backend.module_traits(), state, loss=setup.training_rule(), **options)
    losses = list(session._steps(98, np.arange(120).reshape(3, 40), np.ones(3)))
    moments = [moment for own in session._optimizer.moments.values() for moment in own]
    assert len(session._masks._on_device) >= 3
    assert {it.device.type for it in (*losses, *moments, *session._masks._on_device.values())} == {"meta"}


def test_a_run_that_diverges_says_so_but_a_buffer_may_hold_infinity():
    module = seeded(Calling, nn.Identity())
    module.register_buffer("causal", torch.full((2, 2), -torch.inf).triu(1))
    assert trained(module).status == "finished"
    with pytest.raises(wb.DivergedError, match="training diverged"):
        trained(module, optimizer=optim.SGD(1e38))
