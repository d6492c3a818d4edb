"""Small PyTorch models of the families that people shrink for devices, written in the ways that people write them."""

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def normed(inputs, outputs, kernel, activation=nn.ReLU, rank=2, **options):
    conv, norm = (getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "BatchNorm"))
    convolution = conv(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(convolution, norm(outputs), activation())


def classifier(*body, features, classes=4):
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, classes))


class Mnist(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.drop = nn.Conv2d(2, 12, 3), nn.Conv2d(12, 16, 3), nn.Dropout2d(0.1)
        self.hidden, self.scores = nn.Linear(64, 24), nn.Linear(24, 4)

    def forward(self, x):
        x = self.drop(F.max_pool2d(F.relu(self.second(F.relu(self.first(x)))), 2))
        return F.log_softmax(self.scores(F.relu(self.hidden(torch.flatten(x, 1)))), dim=1)


class Inception(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.branches = nn.ModuleList(
            [
                normed(inputs, width, 1),
                nn.Sequential(normed(inputs, width, 1), normed(width, 2 * width, 3)),
                nn.Sequential(normed(inputs, width // 2, 1), normed(width // 2, width // 2, 5)),
                nn.Sequential(nn.MaxPool2d(3, 1, 1), normed(inputs, width // 2, 1)),
            ]
        )

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches], dim=1)


class DenseBlock(nn.ModuleList):
    def __init__(self, inputs, growth, layers):
        widths = range(inputs, inputs + growth * layers, growth)
        super().__init__(
            nn.Sequential(nn.BatchNorm2d(n), nn.ReLU(), nn.Conv2d(n, growth, 3, padding=1)) for n in widths
        )

    def forward(self, x):
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


class Excitation(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(channels, 6), nn.ReLU(inplace=True), nn.Linear(6, channels), nn.Sigmoid())

    def forward(self, x):
        batch, channels, _, _ = x.size()
        return x * self.gate(F.adaptive_avg_pool2d(x, 1).view(batch, channels)).view(batch, channels, 1, 1).expand_as(x)


class InvertedResidual(nn.Module):
    def __init__(self, inputs, wide, outputs, kernel, stride):
        super().__init__()
        self.expand = normed(inputs, wide, 1, nn.Hardswish)
        self.filter = normed(wide, wide, kernel, nn.Hardswish, stride=stride, groups=wide)
        self.squeeze, self.excite = nn.Conv2d(wide, wide // 4, 1), nn.Conv2d(wide // 4, wide, 1)
        self.project = normed(wide, outputs, 1, nn.Identity)
        self.adds = stride == 1 and inputs == outputs

    def forward(self, x):
        y = self.filter(self.expand(x))
        y = self.project(F.hardsigmoid(self.excite(self.squeeze(y.mean((2, 3), keepdim=True)).relu())) * y)
        return y + x if self.adds else y


def shuffled(x, groups):
    batch, channels, height, width = x.shape
    return x.view(batch, groups, channels // groups, height, width).transpose(1, 2).contiguous().view(x.shape)


class ShuffleUnit(nn.Module):
    def __init__(self, channels):
        super().__init__()
        half = channels // 2
        self.body = nn.Sequential(
            normed(half, half, 1), normed(half, half, 3, nn.Identity, groups=half), normed(half, half, 1)
        )

    def forward(self, x):
        passed, worked = x.chunk(2, dim=1)
        return shuffled(torch.cat((passed, self.body(worked)), 1), 2)


class GroupedShuffleUnit(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.last = normed(channels, 16, 1, groups=2), normed(16, channels, 1, nn.Identity, groups=2)
        self.filter = normed(16, 16, 3, nn.Identity, groups=16)

    def forward(self, x):
        return F.relu(x + self.last(self.filter(shuffled(self.first(x), 2))))


class PaddedShortcut(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.extra = inputs // 2
        self.body = nn.Sequential(
            normed(inputs, 2 * inputs, 3, stride=2), normed(2 * inputs, 2 * inputs, 3, nn.Identity)
        )

    def forward(self, x):
        y = self.body(x)
        y += F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.extra, self.extra), "constant", 0)
        return F.relu(y)


class M5(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = [normed(2, 12, 8, rank=1, stride=2), normed(12, 12, 3, rank=1), normed(12, 24, 3, rank=1)]
        self.blocks, self.pool, self.scores = nn.ModuleList(blocks), nn.MaxPool1d(2), nn.Linear(24, 4)

    def forward(self, x):
        for block in self.blocks:
            x = self.pool(block(x))
        length = int(x.shape[-1]) if torch.jit.is_tracing() else x.shape[-1]  # For PyTorch 2.4's ONNX exporter.
        x = F.avg_pool1d(x, length).permute(0, 2, 1)
        return F.log_softmax(self.scores(x), dim=2)


class TCResNet(nn.Module):
    """Takes a spectrogram as an image of one channel, and treats its frequencies as channels."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(6, 12, (3, 1), padding=(1, 0))
        self.body = nn.Sequential(
            *(nn.Conv2d(12, 16, (5, 1), 2, (2, 0)), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 16, (5, 1), padding=(2, 0)), nn.BatchNorm2d(16)),
        )
        self.shortcut, self.scores = normed(12, 16, 1, stride=2), nn.Conv2d(16, 4, 1)

    def forward(self, x):
        x = self.stem(x.permute(0, 3, 2, 1))
        x = (self.body(x) + self.shortcut(x)).relu()
        return self.scores(F.adaptive_avg_pool2d(x, 1)).squeeze(-1).squeeze(-1)


class CausalBlock(nn.Module):
    def __init__(self, inputs, outputs, dilation):
        super().__init__()
        self.trim = 2 * dilation
        self.convs = nn.ModuleList(
            nn.Conv1d(n, outputs, 3, padding=self.trim, dilation=dilation) for n in (inputs, outputs)
        )
        self.shortcut = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x):
        y = x
        for conv in self.convs:
            y = conv(y)[:, :, : -self.trim].contiguous().relu()
        return (y + self.shortcut(x)).relu()


class TCN(nn.Module):
    def __init__(self, inputs=2, width=12, levels=3, classes=4):
        super().__init__()
        self.blocks = nn.Sequential(*(CausalBlock(width if n else inputs, width, 2**n) for n in range(levels)))
        self.scores = nn.Linear(width, classes)

    def forward(self, x):
        return self.scores(self.blocks(x)[:, :, -1])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([normed(2, 8, 3), normed(8, 12, 3), normed(12, 16, 3)])
        self.spread, self.resize = nn.ConvTranspose2d(16, 12, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear")
        self.up, self.out = nn.ModuleList([normed(24, 12, 3), normed(20, 8, 3)]), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        fine = self.down[0](x)
        coarse = self.down[1](F.max_pool2d(fine, 2))
        x = self.up[0](torch.cat([coarse, self.spread(self.down[2](F.max_pool2d(coarse, 2)))], 1))
        return self.out(self.up[1](torch.cat([fine, self.resize(x)], 1)))


def autoencoder():
    return nn.Sequential(
        *(
            nn.Conv2d(2, 12, 3, 2, 1),
            nn.SiLU(),
            nn.Flatten(),
            nn.Linear(192, 48),
            nn.GELU(),
            nn.Linear(48, 64),
            nn.ELU(),
        ),
        *(nn.Unflatten(1, (16, 2, 2)), nn.Upsample(scale_factor=2), nn.Conv2d(16, 12, 3, padding=1), nn.PReLU(12)),
        nn.ConvTranspose2d(12, 2, 3, 2, 1, 1),
    )


class GatedSignal(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.scores = nn.Conv1d(2, 24, 3), nn.Conv1d(12, 24, 3), nn.Linear(24, 4)

    def forward(self, x):
        values, gates = self.second(F.glu(self.first((x - 0.1) / 2), 1)).split(12, 1)
        x = values.tanh() * gates.sigmoid()
        return self.scores(torch.cat([x.mean(-1), x.max(-1)[0]], -1)).softmax(-1)


IMAGE, SIGNAL = (8, 8, 2), (32, 2)
FAMILIES = {
    "mnist": (Mnist, IMAGE),
    "inception": (lambda: classifier(normed(2, 12, 3), Inception(12, 8), Inception(32, 8), features=32), IMAGE),
    "densenet": (lambda: classifier(nn.Conv2d(2, 12, 3), DenseBlock(12, 8, 3), normed(36, 16, 1), features=16), IMAGE),
    "excitation": (lambda: classifier(normed(2, 16, 3), Excitation(16), normed(16, 16, 3), features=16), IMAGE),
    "mobilenet_v3": (
        lambda: classifier(
            *(normed(2, 12, 3, nn.Hardswish), InvertedResidual(12, 24, 16, 3, 2), InvertedResidual(16, 32, 16, 5, 1)),
            features=16,
        ),
        IMAGE,
    ),
    "shufflenet": (lambda: classifier(normed(2, 24, 3), GroupedShuffleUnit(24), features=24), IMAGE),
    "shufflenet_v2": (lambda: classifier(normed(2, 24, 3), ShuffleUnit(24), ShuffleUnit(24), features=24), IMAGE),
    "padded_resnet": (lambda: classifier(normed(2, 8, 3), PaddedShortcut(8), PaddedShortcut(16), features=32), IMAGE),
    "m5": (M5, SIGNAL),
    "tc_resnet": (TCResNet, (12, 6, 1)),
    "tcn": (TCN, (16, 2)),
    "gated_signal": (GatedSignal, SIGNAL),
    "unet": (UNet, IMAGE),
    "autoencoder": (autoencoder, IMAGE),
}
HEADS = {"mnist": torch.log_softmax, "m5": torch.log_softmax, "gated_signal": torch.softmax}


def built(name):
    """In evaluation mode, with batch norms that have seen data."""
    make, shape = FAMILIES[name]
    torch.manual_seed(0)
    module = make()
    with torch.no_grad():
        for _ in range(20):
            module(torch.randn(8, *shape).movedim(-1, 1))
    return module.eval(), shape


def assert_computes_the_same(name, network, module, x):
    """But for the head, which a network leaves out."""
    with torch.no_grad():
        expected = module.eval()(torch.tensor(x).movedim(-1, 1))
    ours = torch.tensor(network.predict(x)).movedim(-1, 1)
    ours = HEADS[name](ours, 1) if name in HEADS else ours
    assert expected.std(0).max() > 1e-3, "the outputs hardly depend on the input"
    torch.testing.assert_close(ours, expected.reshape(ours.shape), rtol=0, atol=1e-4 * max(1, expected.abs().max()))
