"""The training step that is timed: of a whole model, or of its decoder layers alone."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

import torch

from .model_providers import find_decoder_layers

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Step(ABC):
    """One provider's step on one batch."""

    grad_output: torch.Tensor | None = None

    def __init__(self, model: "PreTrainedModel") -> None:
        self.model = model
        self.layers = torch.nn.ModuleList(find_decoder_layers(model))

    @abstractmethod
    def run_forward(self) -> torch.Tensor:
        """Return the tensor at which the backward pass starts."""

    @abstractmethod
    def finish_step(self) -> None:
        """Run the optimizer, if there is one, and free the gradients."""

    @abstractmethod
    def count_state_bytes(self) -> int:
        """Return the bytes of the parameters and the optimizer state that the step uses."""

    def run_backward(self, output: torch.Tensor) -> None:
        output.backward(self.grad_output)

    def __call__(self) -> None:
        self.run_backward(self.run_forward())
        self.finish_step()


class ModelStep(Step):
    """The embedding, the decoder layers, the head, the model's own loss, the backward pass and the optimizer."""

    def __init__(self, model: "PreTrainedModel", tokens: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(model)
        self.tokens, self.optimizer = tokens, optimizer

    def run_forward(self) -> torch.Tensor:
        return self.model(input_ids=self.tokens, labels=self.tokens, use_cache=False).loss

    def finish_step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def count_state_bytes(self) -> int:
        optimizer_state = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        return sum(tensor.nbytes for tensor in (*self.model.parameters(), *optimizer_state))


class _LayerArguments(NamedTuple):
    """The arguments of a decoder layer after its hidden states, such as the mask and the position embeddings."""

    positional: Sequence[object]
    keywords: Mapping[str, object]


class StackInputs(NamedTuple):
    hidden_states: torch.Tensor
    layer_arguments: Sequence[_LayerArguments]
    grad_output: torch.Tensor


class LayerStackStep(Step):
    """The forward and backward passes of the decoder layers alone."""

    def __init__(self, model: "PreTrainedModel", inputs: StackInputs) -> None:
        super().__init__(model)
        self.inputs, self.grad_output = inputs, inputs.grad_output
        self.parameters = list(self.layers.parameters())

    def run_forward(self) -> torch.Tensor:
        hidden_states = self.inputs.hidden_states.detach().requires_grad_()
        for layer, arguments in zip(self.layers, self.inputs.layer_arguments, strict=True):
            output = layer(hidden_states, *arguments.positional, **arguments.keywords)
            hidden_states = output if isinstance(output, torch.Tensor) else output[0]
        return hidden_states

    def finish_step(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def count_state_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters)


def create_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    """With a learning rate of 0, AdamW does all its reads and writes, and every step sees the same weights."""
    return torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)


def sample_tokens(model: "PreTrainedModel", shape: tuple[int, int]) -> torch.Tensor:
    generator = torch.Generator(model.device).manual_seed(1)
    return torch.randint(model.config.vocab_size, shape, device=model.device, generator=generator)


def record_stack_inputs(model: "PreTrainedModel", tokens: torch.Tensor) -> StackInputs:
    """Run `model` on `tokens`, and return the arguments that it passes to its decoder layers."""
    first_inputs: list[torch.Tensor] = []
    layer_arguments: list[_LayerArguments] = []

    def record_arguments(_layer: torch.nn.Module, args: tuple[torch.Tensor, ...], kwargs: dict[str, object]) -> None:
        if not first_inputs:
            first_inputs.append(args[0])
        layer_arguments.append(_LayerArguments(args[1:], dict(kwargs)))

    with ExitStack() as hooks, torch.no_grad():
        for layer in find_decoder_layers(model):
            hooks.enter_context(layer.register_forward_pre_hook(record_arguments, with_kwargs=True))
        model.base_model(input_ids=tokens, use_cache=False)
    (hidden_states,) = first_inputs
    grad_output = torch.empty_like(hidden_states).normal_(generator=torch.Generator(tokens.device).manual_seed(2))
    return StackInputs(hidden_states, layer_arguments, grad_output)
