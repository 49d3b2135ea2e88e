"""The results of a benchmark run. The field names are the keys of the JSON output, so they must not be renamed."""

import math
from dataclasses import dataclass, field
from typing import Literal

# The sweep's targets. The bandwidth target applies from LARGE_TRAFFIC_BYTES, and the speedup target to every case.
TARGET_BANDWIDTH_UTILIZATION = 0.8
LARGE_TRAFFIC_BYTES = 64_000_000
TARGET_SPEEDUP = 1 / 1.05


@dataclass
class KernelResult:
    op: str
    name: str  # of mxnorm's provider
    rows: int
    hidden: int
    format: str  # empty if nothing is quantised
    dtype: str
    gain: bool  # whether the norm has a weight
    residual: bool
    strides: str
    mode: str  # "graph", or a mode that includes host overhead: "eager" or "compiled"
    fewest_bytes: int  # the minimum memory traffic
    microseconds: float
    gigabytes_per_second: float
    share_of_floor: float  # read it as `bandwidth_utilization`
    speedups: dict[str, float]  # each baseline's time divided by the provider's

    @property
    def bandwidth_utilization(self) -> float:
        """The achieved bandwidth as a fraction of copy bandwidth."""
        return self.share_of_floor

    @property
    def target_ratio(self) -> float:
        """The lowest ratio of a measurement to its target. Without a CUDA graph only the speedup target applies."""
        ratios = [speedup / TARGET_SPEEDUP for speedup in self.speedups.values()]
        if self.mode == "graph" and self.fewest_bytes >= LARGE_TRAFFIC_BYTES:
            ratios.append(self.bandwidth_utilization / TARGET_BANDWIDTH_UTILIZATION)
        return min(ratios, default=math.inf)


@dataclass
class LayerResult:
    op: str
    name: str  # of mxnorm's provider
    tokens: int
    in_features: int
    out_features: int
    format: str
    dtype: str
    strays: float  # LayerCase.flagged_fraction
    microseconds: float  # on a GPU, in a CUDA graph
    ungraphed_microseconds: float  # includes host overhead
    speedups: dict[str, float]  # each baseline's time divided by the provider's
    # The provider's bytes divided by each baseline's: the peak of a training step, or a frozen layer's state.
    memory_shares: dict[str, float]


@dataclass
class RecordedResult:
    module: str  # the norm whose input was recorded
    rows: int
    hidden: int
    format: str
    input_amax: float
    relative_error: float  # of the dequantised output against float64, in the Frobenius norm


@dataclass
class KernelTime:
    name: str
    call_count: int
    microseconds: float  # the sum over the calls


@dataclass
class StepResult:
    """One provider's training step in one mode. A value that was not measured is None."""

    provider: str
    mode: str  # "eager" or "compiled"
    status: Literal["ok", "failed", "wrong"] = "ok"
    reason: str | None = None  # for a status other than "ok"
    relative_errors: dict[str, float] = field(default_factory=dict)  # against eager bfloat16
    microseconds: float | None = None  # by the wall clock
    tokens_per_second: float | None = None
    speedup: float | None = None  # bfloat16's time in the same mode divided by the provider's
    peak_bytes: int | None = None  # includes the parameters and the optimizer state
    activation_bytes: int | None = None  # allocated after the forward pass, minus before it
    host_microseconds: float | None = None  # to enqueue a step on a small batch
    profile: list[KernelTime] = field(default_factory=list)


@dataclass
class ModelResult:
    model: str
    layer_count: int
    layers_only: bool
    batch_size: int
    sequence_length: int
    format: str
    steps: list[StepResult]

    @property
    def has_error(self) -> bool:
        """Whether a result is wrong, or mxnorm did not run. A baseline that cannot run is not an error."""
        return any(
            step.status == "wrong" or (step.status, step.provider) == ("failed", "mxnorm") for step in self.steps
        )


@dataclass
class Report:
    device: str
    versions: dict[str, str]
    copy_gigabytes_per_second: float
    results: list[KernelResult] = field(default_factory=list)
    layers: list[LayerResult] = field(default_factory=list)
    host_microseconds: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    recorded: list[RecordedResult] = field(default_factory=list)
    models: list[ModelResult] = field(default_factory=list)
