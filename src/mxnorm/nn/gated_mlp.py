"""A gated MLP whose activation is fused into the quantisation of its GEMMs' operands."""

import torch

from ..core.activations import ACTIVATIONS
from ..core.formats import Format
from ..core.norm import Norm
from ..core.recipe import Recipe
from ..functional.gated_mlp import apply_gated_mlp
from ..utils.arguments import check_choice, check_number
from ..utils.torch_internals import has_hooks
from .linear import Linear, check_size, get_fusable_layers
from .norms import MXNorm, RMSNorm


class GatedMLP(torch.nn.Module):
    """down_proj(activation(gate_proj(y)) * up_proj(y)), where y is norm(x), or x if there is no norm.

    The three layers are `Linear` modules without biases. While they are trained with one recipe and have no hooks or
    adapters, they run as one fused block. Otherwise each is called, with the same result.

    Args:
        norm: None, "rms", "mx" or a Norm.
        activation: "silu", "gelu" or "gelu_tanh".
        eps: the norm's.
    """

    norm: RMSNorm | MXNorm | None
    # The names of the submodules that take the input. A converted MLP may have one layer for both gate and up.
    input_names: tuple[str, ...] = ("gate_proj", "up_proj")
    # The name of a converted MLP's activation submodule, whose hooks must run
    activation_name: str | None = None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        norm: str | Norm | None = None,
        activation: str = "silu",
        recipe: str | Format | Recipe | None = "mxfp8",
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_size, size = check_size("hidden_size", hidden_size), check_size("intermediate_size", intermediate_size)
        check_choice("activation", activation, ACTIVATIONS)
        check_number("eps", eps, minimum=0.0)
        self.activation, norm = activation, None if norm is None else Norm.get(norm)
        if norm is None:
            self.norm = None
        elif norm.kind == "rms":
            self.norm = RMSNorm(hidden_size, eps, recipe=recipe, device=device, dtype=dtype)
        else:
            self.norm = MXNorm(hidden_size, eps, p=norm.p, block=norm.block, recipe=recipe, device=device, dtype=dtype)
        self.gate_proj, self.up_proj, self.down_proj = (
            Linear(*sizes, bias=False, recipe=recipe, device=device, dtype=dtype)
            for sizes in ((hidden_size, size), (hidden_size, size), (size, hidden_size))
        )
        if self.norm is not None:
            for layer in (self.gate_proj, self.up_proj):
                vars(layer)["input_norms"] = (self.norm,)
            vars(self.down_proj)["input_norms"] = ()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x if self.norm is None else self.norm(x)
        input_layers = [getattr(self, name) for name in self.input_names]
        activation = (
            ACTIVATIONS[self.activation] if self.activation_name is None else getattr(self, self.activation_name)
        )
        layers = get_fusable_layers([*input_layers, self.down_proj])
        is_hooked = isinstance(activation, torch.nn.Module) and has_hooks(activation)
        if not layers or is_hooked or any(layer.bias is not None for layer in layers):
            outputs = [layer(y) for layer in input_layers]
            gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, -1)
            return self.down_proj(activation(gate) * up)
        for layer in input_layers:
            layer.inspect_input(y)
        weights = [layer.weight for layer in input_layers]
        return apply_gated_mlp(y, weights, self.down_proj.weight, self.activation, self.down_proj.recipe)  # type: ignore[arg-type]

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
