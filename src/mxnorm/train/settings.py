"""The settings that determine a run's losses."""

import math
from dataclasses import dataclass, fields, replace
from pathlib import PurePath
from typing import NamedTuple

from ..core.formats import FORMATS
from ..core.norm import POWERS, Norm
from ..utils.arguments import check_choice


@dataclass(frozen=True)
class Sizes:
    hidden: int
    layers: int
    intermediate: int
    heads: int
    key_value_heads: int


class Preset(NamedTuple):
    sizes: Sizes
    length: int
    batch: int
    micro_batch: int
    steps: int
    lr: float
    recompute_activations: bool = False


PRESETS = {
    "tiny": Preset(Sizes(128, 2, 384, 4, 4), length=128, batch=16, micro_batch=16, steps=600, lr=3e-3),
    "125m": Preset(Sizes(768, 18, 2048, 12, 12), length=1024, batch=64, micro_batch=32, steps=800, lr=1e-3),
    "1b": Preset(Sizes(2048, 16, 8192, 32, 8), length=4096, batch=256, micro_batch=2, steps=20_000, lr=5e-4),
    "8b": Preset(
        Sizes(4096, 32, 14_336, 32, 8),
        length=4096,
        batch=1024,
        micro_batch=2,
        steps=40_000,
        lr=3e-4,
        recompute_activations=True,
    ),
}


# The presets' learning rates are for random weights, and would destroy pretrained ones.
PRETRAINED_LR = 2e-5
TOKEN_DTYPES = ("uint8", "uint16", "uint32", "int16", "int32", "int64")


class Corpus(NamedTuple):
    """The "corpus" entry of run.json."""

    arrays: list[str]  # Relative to the run directory, or absolute for the user's token files.
    vocabulary: int
    fingerprint: str


@dataclass(frozen=True)
class Settings:
    """The "settings" entry of run.json. Fields are named after the command's options."""

    preset: str
    sizes: Sizes  # Stored, as a preset may change. Unused with `config` or `pretrained`.
    length: int
    batch: int
    steps: int
    lr: float
    data: tuple[str, ...] = ()
    glob: str | None = None
    tokenizer: str | None = None
    norm: str | None = "mx"  # None keeps the norms of `pretrained`.
    p: int = 2
    format: str = "mxfp8"
    seed: int = 0
    shuffled: bool = True  # False in stored version 1, whose runs resume in their strided order.
    text_field: str | None = None
    token_dtype: str | None = None
    config: str | None = None
    pretrained: str | None = None

    def __post_init__(self) -> None:
        if self.config and self.pretrained:
            raise ValueError("--config and --pretrained are mutually exclusive")
        if self.token_dtype is not None:
            check_choice("--token-dtype", self.token_dtype, TOKEN_DTYPES)
        if self.norm is not None:
            check_choice("--norm", self.norm, ("rms", "mx"))
        check_choice("--p", self.p, POWERS if self.norm == "mx" else (2,))
        check_choice("--format", self.format, ("bf16", *FORMATS))
        for name in ("length", "batch", "steps", "lr"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"--{name} must be above zero; got {getattr(self, name)}")

    @staticmethod
    def from_options(options: dict) -> "Settings":
        name = options.get("preset", "tiny")
        check_choice("--preset", name, PRESETS)
        defaults = {f.name: getattr(PRESETS[name], f.name) for f in fields(Settings) if f.name in Preset._fields}
        if "layers" in options and options.keys() & {"config", "pretrained"}:
            raise ValueError("--layers applies to a preset's model, and not to --config or --pretrained")
        if "pretrained" in options:
            if "p" in options and "norm" not in options:
                raise ValueError("--p would change the norm of --pretrained: pass --norm mx too")
            defaults |= {"norm": None, "lr": PRETRAINED_LR}
        values = {"preset": name} | defaults | options
        sizes = replace(values["sizes"], layers=values.pop("layers", values["sizes"].layers))
        return Settings(**values | {"sizes": sizes})

    @staticmethod
    def from_stored(stored: dict) -> "Settings":
        converted: dict = {"sizes": Sizes(**stored["sizes"]), "data": tuple(stored["data"])}
        converted["shuffled"] = stored.get("shuffled", False)
        return Settings(**stored | converted)

    @property
    def layers(self) -> int:
        return self.sizes.layers

    @property
    def model_source(self) -> str | None:
        return self.pretrained or self.config

    @property
    def norm_config(self) -> Norm | None:
        return None if self.norm is None else Norm(self.norm, self.p)

    @property
    def recipe(self) -> str | None:
        return None if self.format == "bf16" else self.format

    @property
    def variant(self) -> str:
        if self.model_source:
            source = PurePath(self.model_source)
            model = source.parent.name if source.name == "config.json" else source.name.removesuffix(".json")
        else:
            model = self.preset + ("" if self.layers == PRESETS[self.preset].sizes.layers else f"-{self.layers}layers")
        return "-".join(filter(None, (model, f"mx{self.p}" if self.norm == "mx" else self.norm, self.format)))

    def compute_lr(self, step: int) -> float:
        """Return the learning rate of the 1-based `step`: linear warmup for 5%, then cosine decay to `lr / 10`."""
        warmup_steps = max(1, self.steps // 20)
        if step <= warmup_steps:
            return self.lr * step / warmup_steps
        return self.lr * (0.55 + 0.45 * math.cos(math.pi * (step - warmup_steps) / (self.steps - warmup_steps)))
