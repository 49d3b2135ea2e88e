"""Loading a Transformers causal language model, and splitting a text into token windows for it."""

from collections.abc import Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..utils import texts
from ..utils.errors import UserError, format_error, require_transformers
from . import model_files

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase
    from transformers.pytorch_utils import Conv1D

DEFAULT_LENGTH = 2048


class TextSource(NamedTuple):
    path: Path
    tokens: int  # The maximum number to read.
    length: int | None  # Tokens per window.
    field: str | None = None  # Of JSON Lines or Parquet records.


def load_model_and_windows(
    source: str, text: TextSource, device: torch.device
) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    """Return the model and the windows. The model uses its saved dtype on a GPU, and float32 on the CPU."""
    require_transformers("running a model")
    import transformers

    # Start reading now, so that a bad file is refused before a long download. It may be a pipe, so open it only once.
    chunks = texts.read_text(text.path, text.field, 1 << 16)
    if not (first := next(chunks, "")):
        raise UserError(f"{text.path} is empty")
    model = load_model(source, torch.float32 if device.type == "cpu" else "auto")
    windows = _split_windows(source, text, chain([first], chunks), model)
    _replace_transposed_layers(model, transformers.pytorch_utils.Conv1D)
    return model.to(device).eval().requires_grad_(False), [window.to(device) for window in windows]


def load_model(source: str, dtype: torch.dtype | str) -> "PreTrainedModel":
    """Load a causal language model on the CPU as it was saved. Never run code from its repository."""
    import transformers

    from .. import hf  # noqa: F401  # Lets from_pretrained restore a converted model.

    if Path(source).is_file():
        raise UserError(f"{source} is a file: to run a model, give its directory or its name on the hub")
    model_files.find_tensor_files(source)
    loader: Any = transformers.AutoModelForCausalLM  # Its annotations omit output_loading_info.
    try:
        model, loading_info = loader.from_pretrained(
            source,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # The loaders and the file parsers raise errors of many types.
        raise UserError(f"{source} cannot be loaded as a causal language model: {format_error(error)[:400]}") from None
    if loading_info["missing_keys"]:
        raise UserError(f"{source} is not a whole causal language model: it lacks {min(loading_info['missing_keys'])}")
    return model


def get_vocabulary_size(model: "PreTrainedModel") -> int:
    return len(model.get_input_embeddings().get_parameter("weight"))


def _get_context_length(model: "PreTrainedModel") -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def check_length(model: "PreTrainedModel", length: int, source: str) -> None:
    if (limit := _get_context_length(model)) and length > limit:
        raise UserError(f"--length must be at most {limit}, the context of {source}; got {length}")


def _replace_transposed_layers(model: "PreTrainedModel", layer_class: "type[Conv1D]") -> None:
    """Replace GPT-2's Conv1D modules, whose weight is transposed, with torch.nn.Linear."""
    for name, module in list(model.named_modules()):
        if type(module) is layer_class:
            linear = torch.nn.Linear(module.nx, module.nf, device="meta")
            linear.weight, linear.bias = torch.nn.Parameter(module.weight.T.contiguous()), module.bias
            model.set_submodule(name, linear)


def _split_windows(
    source: str, text: TextSource, chunks: Iterable[str], model: "PreTrainedModel"
) -> list[torch.Tensor]:
    """Split into non-overlapping windows. Each starts with the BOS token if the tokenizer adds one."""
    length = text.length or min(DEFAULT_LENGTH, _get_context_length(model) or DEFAULT_LENGTH)
    check_length(model, length, source)
    tokenizer = texts.load_tokenizer(source)
    start = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
    tokens, step = _encode_prefix(chunks, text.tokens, tokenizer), length - len(start)
    if len(tokens) < 2:
        raise UserError(f"{text.path} is too short: at least two tokens are needed")
    if max(tokens) >= get_vocabulary_size(model):
        raise UserError(f"the tokenizer of {source} gives token {max(tokens)}, which the model does not have")
    windows = [start + tokens[first : first + step] for first in range(0, len(tokens), step)]
    return [torch.tensor([window]) for window in windows if len(window) > 1]


def _encode_prefix(chunks: Iterable[str], count: int, tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """Return the first `count` tokens of the whole text, reading only as much of it as is needed."""
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    consumed, size, next_attempt_size = [], 0, 4 * count
    for chunk in chunks:
        consumed.append(chunk)
        if (size := size + len(chunk)) >= next_attempt_size:
            if len(tokens := encode("".join(consumed))) > count + 64:  # The last tokens depend on the following text.
                return tokens[:count]
            next_attempt_size = 2 * size
    return encode("".join(consumed))[:count]
