"""The two workloads of `make gpu-check`: a convnet shaped like ResNet-50, and a transformer of 98M parameters."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        layers = [
            conv(inputs, width, 1),
            nn.ReLU(),
            conv(width, width, 3, stride),
            nn.ReLU(),
            conv(width, 4 * width, 1),
        ]
        self.body = nn.Sequential(*layers)
        self.shortcut = nn.Identity() if inputs == 4 * width else conv(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.body(x) + self.shortcut(x))


class Convnet(nn.Module):
    def __init__(self, depths: tuple[int, ...] = (3, 4, 6, 3), width: int = 64, classes: int = 1000) -> None:
        super().__init__()
        layers, channels = [conv(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                layers.append(Bottleneck(channels, width * 2**stage, 2 if stage and not block else 1))
                channels = 4 * width * 2**stage
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(channels, classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The loss, for images of bytes with their channels last."""
        features = self.body(images.permute(0, 3, 1, 2) / 127.5 - 1).mean((2, 3))
        return functional.cross_entropy(self.head(features), labels)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, depth: int = 12, width: int = 768, vocabulary: int = 16384, context: int = 512) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embed.weight, std=0.02)
        self.places = nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.Sequential(*(Block(width, max(width // 64, 1)) for _ in range(depth)), nn.LayerNorm(width))

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The loss."""
        logits = functional.linear(self.blocks(self.embed(tokens) + self.places), self.embed.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Repeated(torch.utils.data.Dataset[Any]):
    """An ordinary Dataset of 100,000 samples, which takes little memory since they repeat."""

    def __init__(self, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        self.inputs = inputs
        self.targets = targets

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.inputs[index % len(self.inputs)], self.targets[index % len(self.inputs)]


BATCH_SIZES = {"convnet": 128, "transformer": 32}


def make_model(name: str, tiny: bool) -> nn.Module:
    if name == "convnet":
        return Convnet((1,), 2, 10) if tiny else Convnet()
    return Transformer(1, 8, 10, 4) if tiny else Transformer()


def make_data(name: str, tiny: bool) -> Repeated:
    if name == "convnet":
        size = 16 if tiny else 224
        return Repeated(torch.randint(256, (256, size, size, 3), dtype=torch.uint8), torch.randint(10, (256,)))
    tokens = torch.randint(10 if tiny else 16384, (256, 5 if tiny else 513))
    return Repeated(tokens[:, :-1].clone(), tokens[:, 1:].clone())
