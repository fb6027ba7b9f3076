"""The programs of training.py and fine_tuning.py, as a user of PyTorch would write them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional


class _Block(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.causal, self.norm = causal, nn.LayerNorm(width)
        self.into_heads, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), *wide, nn.Dropout(0.1))

    def forward(self, x: Any) -> Any:
        heads = self.into_heads(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, None, 0.1, self.causal)
        x = x + functional.dropout(self.merge(mixed.transpose(1, 2).flatten(2)), 0.1)
        return x + self.feed_forward(x)


class _Transformer(nn.Module):
    def __init__(self, words: int, length: int, width: int, causal: bool) -> None:
        super().__init__()
        self.causal, self.embed = causal, nn.Embedding(words, width)
        self.positions = nn.Parameter(0.05 * torch.randn(length, width))
        self.blocks = nn.Sequential(_Block(width, causal), _Block(width, causal))
        language = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, words))
        self.head = language if causal else nn.Linear(width, 4)

    def forward(self, ids: Any) -> Any:
        x = self.blocks(self.embed(ids) + self.positions)
        return self.head(x if self.causal else x.mean(1))


class _Tagger(nn.Module):
    """It runs over the padding too, which is faster on a CPU than packing the sequences."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(5000, 64), nn.Linear(256, 10)
        self.lstm = nn.LSTM(64, 128, batch_first=True, bidirectional=True)

    def forward(self, ids: Any) -> Any:
        return self.head(self.lstm(self.embed(ids))[0])


def _mlp() -> nn.Module:
    stack: list[nn.Module] = []
    for before, width in ((256, 1024), (1024, 1024), (1024, 512)):
        stack += [nn.Linear(before, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*stack, nn.Linear(512, 1))


def _level(before: int, channels: int) -> nn.Module:
    stack: list[nn.Module] = []
    for size in (before, channels):
        stack += [nn.Conv2d(size, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels)]
        stack += [nn.ReLU()]
    return nn.Sequential(*stack)


class _UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = (3, 16), (16, 32), (32, 64), (64, 32), (48, 16)
        self.levels = nn.ModuleList(_level(*each) for each in sizes)
        self.grow, self.head = nn.ConvTranspose2d(64, 32, 2, 2), nn.Conv2d(16, 3, 1)

    def forward(self, image: Any) -> Any:
        fine = self.levels[0](image)
        medium = self.levels[1](functional.max_pool2d(fine, 2))
        coarse = self.levels[2](functional.max_pool2d(medium, 2))
        y = self.levels[3](torch.cat([self.grow(coarse), medium], 1))
        y = self.levels[4](torch.cat([functional.interpolate(y, scale_factor=2), fine], 1))
        return self.head(y).permute(0, 2, 3, 1)


def _small_cnn() -> nn.Module:
    stack: list[nn.Module] = []
    for before, channels in ((1, 32), (32, 64)):
        stack += [nn.Conv2d(before, channels, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*stack, nn.Flatten(), nn.Dropout(0.5), nn.Linear(1600, 10))


class _NormedStack(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        parts = ((nn.LayerNorm(256), nn.Linear(256, 256), nn.GELU()) for _ in range(8))
        self.blocks = nn.ModuleList(nn.Sequential(*each) for each in parts)
        self.head = nn.Linear(256, 10)

    def forward(self, x: Any) -> Any:
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)

    def penalty(self) -> Any:
        return 0.01 * sum(block[1].weight.square().sum() for block in self.blocks)


class _LowRank(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer, self.down = layer, nn.Linear(layer.in_features, 8, bias=False)
        self.up = nn.Linear(8, layer.out_features, bias=False)

    def forward(self, x: Any) -> Any:
        return self.layer(x) + self.up(self.down(x))


class _DistilBert(nn.Module):
    def __init__(self, low_rank: bool) -> None:
        import transformers

        super().__init__()
        kind = transformers.DistilBertForSequenceClassification
        self.model = kind.from_pretrained("distilbert/distilbert-base-uncased").train()
        self.model.distilbert.requires_grad_(not low_rank)
        for block in self.model.distilbert.transformer.layer if low_rank else ():
            attention = block.attention
            attention.q_lin, attention.v_lin = _LowRank(attention.q_lin), _LowRank(attention.v_lin)

    def forward(self, ids: Any) -> Any:
        return self.model(ids).logits


# How each model is made, whether its weights decay, and how its gradients are clipped.
_PROGRAMS: dict[str, tuple[Callable[[], Any], bool, str]] = {
    "transformer_encoder": (lambda: _Transformer(8000, 64, 256, causal=False), True, "together"),
    "small_gpt": (lambda: _Transformer(4000, 128, 128, causal=True), True, ""),
    "lstm": (_Tagger, False, ""),
    "mlp": (_mlp, False, ""),
    "unet": (_UNet, False, ""),
    "small_cnn": (_small_cnn, False, ""),
    "normed_stack": (_NormedStack, True, "each"),
    "distilbert": (lambda: _DistilBert(low_rank=False), False, ""),
    "distilbert_lora": (lambda: _DistilBert(low_rank=True), False, ""),
}


def training_step(name: str, x: Any, y: Any) -> Callable[[], float]:
    """It uses the fused optimizer and channels-last images, which are the fastest on a CPU."""
    make, decays, clipping = _PROGRAMS[name]
    model, inputs, labels = make(), torch.from_numpy(x), torch.from_numpy(y)
    if inputs.ndim == 4:
        model, inputs = model.to(memory_format=torch.channels_last), inputs.permute(0, 3, 1, 2)
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = (torch.optim.AdamW if decays else torch.optim.Adam)(weights, 1e-4, fused=True)
    clipped = {"together": [weights], "each": [[each] for each in weights]}.get(clipping, [])

    def step() -> float:
        optimizer.zero_grad()
        logits = model(inputs)
        if labels.is_floating_point():
            loss = functional.binary_cross_entropy_with_logits(logits, labels)
        else:
            loss = functional.cross_entropy(logits.flatten(0, -2), labels.flatten().long())
        (loss + model.penalty() if isinstance(model, _NormedStack) else loss).backward()
        for group in clipped:
            nn.utils.clip_grad_norm_(group, 1.0)
        optimizer.step()
        return loss.item()

    return step
