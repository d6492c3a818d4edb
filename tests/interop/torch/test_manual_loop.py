"""The manual's torch.nn.utils.prune loop, run as printed."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb

torch = pytest.importorskip("torch")


def test_the_loop_follows_the_schedule_and_pruned_weights_never_return():
    page = (Path(__file__).parents[3] / "docs" / "interop.md").read_text(encoding="utf-8")
    (loop,) = (
        block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "should_prune_at_step" in block
    )
    images = np.random.default_rng(0).integers(0, 256, (80 * 128, 4, 4, 1), np.uint8)
    data = SimpleNamespace(train=(images, images[:, 0, 0, 0] // 128), classes=np.arange(2))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 10, 2), torch.nn.Flatten(), torch.nn.Linear(90, 2))
    start, used = model[2].weight.detach().clone(), []
    model.register_forward_hook(
        lambda *_: used.append(torch.cat([model[index].weight.detach().flatten() == 0 for index in (0, 2)]))
    )
    names = {"wb": wb, "np": np, "torch": torch, "F": torch.nn.functional, "experiment": SimpleNamespace(data=data)}
    exec(loop, names | {"Net": lambda: model})

    expected = [round(220 * 0.9 * (1 - (1 - np.clip(step // 10 - 1, 0, 5) / 5) ** 3)) for step in range(80)]
    assert [int(zeros.sum()) for zeros in used] == expected
    assert (torch.stack(used).int().diff(dim=0) >= 0).all()
    assert (model[2].weight != start).all(), "the optimizer must still hold the parameters after each cut"
