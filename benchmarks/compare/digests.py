"""Prints, as JSON, digests of all that varied experiments give. It uses only what every release offers."""

import hashlib
import itertools
import json
import tempfile
import warnings
from pathlib import Path

import numpy as np

import workbench as wb
from workbench import nn, optim

CUBIC = wb.Cubic(6, 26, 0.7, frequency=4)
FOOTPRINT = ["flash_bytes", "ram_bytes", "instructions"]


def models() -> dict[str, tuple[list[nn.Layer], tuple[int, ...]]]:
    def fork(*layers):
        return nn.Residual([nn.Dense(12), *layers])

    block = [nn.Conv(12, 3, stride=2, padding=1), nn.BatchNorm(), nn.ReLU(), nn.Conv(12, 3, padding="same", groups=12)]
    return {
        "mlp": ([nn.Dense(40), nn.ReLU(), nn.Dropout(0.2), nn.Dense(16, bias=False), nn.Tanh()], (20,)),
        "1d": (
            [
                *(nn.Conv(8, 3, dilation=2, padding=[(4, 0)]), nn.LeakyReLU(0.2), nn.AvgPool(3, stride=2, padding=1)),
                nn.Sequential([nn.Conv(12, 2, groups=2), nn.Sigmoid()], name="inner"),
                *(nn.AdaptiveAvgPool(3), nn.Flatten(), nn.BatchNorm()),
            ],
            (17, 3),
        ),
        "2d": (
            [
                *(nn.Conv(10, 3), nn.ReLU(), nn.Residual(block, shortcut=[nn.Dropout(0.1), nn.Conv(12, 1, stride=2)])),
                *(nn.ReLU(), nn.MaxPool(2, ceil_mode=True), nn.Flatten(), nn.Dropout(0.3), nn.Dense(20), nn.ReLU()),
            ],
            (11, 11, 2),
        ),
        "3d": ([nn.Conv(6, 2), nn.ReLU(), nn.MaxPool(2, stride=1), nn.AvgPool(2), nn.Flatten()], (6, 6, 6, 1)),
        # One output has five readers, so the order in which their gradients are added shows in the bits.
        "nested": (
            [
                *(nn.Dense(12), nn.ReLU()),
                nn.Residual([fork(nn.ReLU()), nn.Dropout(0.1)], shortcut=[nn.Residual([], shortcut=[fork(nn.Tanh())])]),
                *(nn.Residual([nn.Dense(12)], shortcut=[fork(), nn.ReLU()]), nn.Residual([]), nn.ReLU()),
            ],
            (9,),
        ),
    }


def experiments() -> dict[str, wb.Experiment]:
    """Every model under every pruning, while the optimizers and the tasks take turns."""
    prunings = [
        None,
        wb.Pruning(CUBIC),
        wb.Pruning(wb.Linear(0, 36, 0.95, frequency=3), allocation="uniform", min_density=0.1),
        wb.Pruning(wb.OneShot(36, 0.6), allocation="erk"),
        wb.Pruning(wb.Polynomial(3, 30, 0.8, power=2, frequency=5), criterion="lamp", allocation={"dense_1": 2}),
        wb.Pruning(wb.Iterative(5, 25, 0.5, rounds=3), criterion="wanda", pattern=wb.NM(2, 4)),
        wb.Pruning(wb.Piecewise({4: 0.3, 14: 0.6}), criterion="taylor", pattern=wb.Block(2, 4), exclude=["last"]),
        wb.Pruning(CUBIC, criterion="random", allocation="erk"),
        wb.Pruning(CUBIC.replace(final_sparsity=0.5), pattern="channel"),
        wb.Pruning(wb.OneShot(13, 0.4), criterion=saliency, pattern="channel", allocation="uniform"),
    ]
    optimizers = itertools.cycle(
        [
            optim.AdamW(optim.Cosine(0.01, warmup_steps=3)),
            optim.SGD(optim.StepDecay(0.005, [20]), momentum=0.9, weight_decay=0.01),
            optim.RMSProp(0.002),
            optim.AdaGrad(0.02),
        ]
    )
    found = {}
    for name, (layers, shape) in models().items():
        x = np.random.default_rng(0).normal(size=(300, *shape)).astype(np.float32)
        y = x.reshape(300, -1)[:, :3]
        tasks = wb.Dataset(x, y), wb.Dataset(x, y.argmax(axis=1)), wb.Dataset((x > 0).astype(np.uint8), y[:, 0] > 0)
        for seed, pruning in enumerate(prunings):
            found[f"{name}, pruning {seed}"] = wb.Experiment(
                nn.Sequential([*layers, nn.Dense(3), nn.Dense(3, name="last")], name=name),
                tasks[len(found) % 3],
                steps=wb.Steps(3, batch_size=70, batches_per_superbatch=12),
                optimizer=next(optimizers),
                pruning=pruning,
                seed=seed,
            )
    return found


def saliency(layer):
    return np.abs(layer.weights * layer.gradients) + layer.rng.random(layer.weights.shape) * layer.inputs.std()


def digest(*parts) -> str:
    texts = (part.tobytes() if isinstance(part, np.ndarray) else str(part).encode() for part in parts)
    return hashlib.sha256(b"".join(texts)).hexdigest()[:16]


def of_stores(network: wb.Network) -> str:
    return digest(*network.params, *(store[key] for store in network.params.values() for key in sorted(store)))


def of_run(run: wb.Run) -> str:
    tables = run.history.drop(columns=["seconds", "samples_per_second"]), run.trace, run.layer_history
    return digest(run, run.reused_steps, of_stores(run.network), *(table.to_csv() for table in tables))


def of_file(write, folder: Path) -> str:
    (folder / "file").unlink(missing_ok=True)  # It may be of another kind, which no writer replaces.
    write(folder / "file")
    return digest((folder / "file").read_bytes())


def results(experiment: wb.Experiment, folder: Path) -> dict[str, str]:
    run, data = experiment.run(progress=False), experiment.data
    network, compacted, x = run.network, run.network.compact(), data.validation[0]
    experiment.run(progress=False, until_step=17, checkpoint=folder / "run")
    criterion = saliency if experiment.pruning and experiment.pruning.criterion is saliency else None
    again = experiment.replace(model=compacted, pruning=wb.Pruning(wb.OneShot(2, 0.8)))
    variants = {"own": None if criterion else experiment.pruning, "again": again}
    sweep = wb.sweep(experiment, variants, seeds=1, directory=folder / "sweep", progress=False)
    passed, module = network.copy(), wb.interop.to_torch(compacted)
    quantized = network.quantize(data)
    return {
        "printed": digest(experiment.model, experiment.optimizer, experiment.preview(), network, network.summary()),
        "run": of_run(run),
        "resumed": of_run(wb.load_run(folder / "run", data, criterion=criterion).resume(progress=False)),
        "branched": of_run(run.branch(wb.Pruning(wb.Cubic(15, 30, 0.6)), progress=False)),
        "from the compacted network": of_run(sweep.runs["again", experiment.seed]),
        "sweep": digest(sweep, sweep.table.drop(columns=["seconds", *FOOTPRINT]).to_csv()),
        "keys": digest(*sorted(path.name for path in (folder / "sweep").iterdir())),
        "predictions": digest(network.predict(x), run.evaluate(*data.validation).to_numpy()),
        "passes": digest(passed.backward(passed.forward(x)), of_stores(passed)),
        "cost": digest(network.cost(batch_size=1).drop("predict_seconds")),
        "file": of_file(network.save, folder),
        "compacted file": of_file(compacted.save, folder),
        "ONNX": of_file(lambda path: wb.interop.to_onnx(compacted, path), folder),
        "integers": digest(quantized.predict(x), quantized.summary()[["alive", "error"]].to_csv()),
        "quantized file": of_file(quantized.save, folder),
        "int8 ONNX": of_file(lambda path: wb.interop.to_onnx(quantized, path), folder),
        "footprint": digest(network.footprint(by_layer=True).to_csv(), quantized.footprint().to_csv()),
        "sweep's footprints": digest(sweep.table[FOOTPRINT].to_csv()),
        "PyTorch": digest(module, *(tensor.numpy() for tensor in module.state_dict().values())),
        "back from PyTorch": of_file(wb.interop.from_torch(module, data.input_shape).save, folder),
    }


def main() -> None:
    found = {}
    for name, experiment in experiments().items():
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            found[name] = results(experiment, Path(folder))
        found[name]["warnings"] = digest(*sorted(str(it.message) for it in caught if it.category is UserWarning))
    print(json.dumps(found))


if __name__ == "__main__":
    main()
