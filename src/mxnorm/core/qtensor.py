"""The block-quantised tensor type."""

from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

import torch

from ..utils import torch_internals
from .formats import Format
from .layouts import check_public_layout, get_quantized_meta
from .tensor_meta import TensorMeta
from .validation import INPUT_DTYPES, check_dtype, check_tensor_scale, get_tensor_key


class QTensor:
    """Element codes and their scales, blocked along the last dimension. It is a pytree of its tensors.

    Args:
        data: the codes, with the last dimension padded to whole blocks. uint8 is taken as raw bytes.
        scale: one scale for each block. For one-byte scales, uint8 is taken as raw bytes.
        format: a Format or its name.
        shape: the logical shape. By default it is that of `data`, padding included.
        layout: the order of `scale`, "compact" or "swizzled".
        tensor_scale: for formats with e4m3 scales, which need it: a number or a one-value tensor.
    """

    data: torch.Tensor
    scale: torch.Tensor
    format: Format
    shape: torch.Size
    layout: str
    tensor_scale: torch.Tensor | None
    # Only in the operands that a layer makes for itself: float32, in the rebased layout or in place of `tensor_scale`
    row_scale: torch.Tensor | None

    # `ops` sets this, as this package cannot import it.
    dequantize_function: ClassVar[Callable[["QTensor", torch.dtype], torch.Tensor]]

    def __init__(
        self,
        data: torch.Tensor,
        scale: torch.Tensor,
        format: str | Format,
        *,
        shape: Sequence[int] | None = None,
        layout: str = "compact",
        tensor_scale: torch.Tensor | float | None = None,
    ) -> None:
        format = Format.get(format)
        check_public_layout(layout, format)
        stored_shape, _, _, device = get_tensor_key("data", data)
        if not stored_shape:
            raise ValueError("data must have at least one dimension; got a scalar")
        if shape is None:
            shape = (*stored_shape[:-1], stored_shape[-1] * format.encoding.per_byte)
        elif not isinstance(shape, Sequence) or not shape or not all(_is_size(size) for size in shape):
            raise ValueError(f"shape must be one or more sizes; got {shape!r}")
        self.format, self.layout, self.shape = format, layout, torch.Size(shape)
        meta = get_quantized_meta(shape, format, layout)
        self.data = self._check_part("data", data, meta.data, device)
        self.scale = self._check_part("scale", scale, meta.scale, device)
        self.tensor_scale = self.row_scale = None
        if format.has_tensor_scale != (tensor_scale is not None):
            raise ValueError("tensor_scale must be given for formats with e4m3 scales, and for no others")
        if isinstance(tensor_scale, torch.Tensor) and torch.compiler.is_compiling():
            self.tensor_scale = tensor_scale.detach().to(device, torch.float32).reshape(())
        elif tensor_scale is not None:
            checked = check_tensor_scale(tensor_scale, device)
            if isinstance(checked, torch.Tensor):
                self.tensor_scale = checked.detach().float().reshape(())
            else:
                self.tensor_scale = data.new_full((), checked, dtype=torch.float32)

    def _check_part(self, name: str, tensor: torch.Tensor, expected: TensorMeta, device: torch.device) -> torch.Tensor:
        """Return `tensor` with the expected dtype."""
        shape, _, dtype, actual_device = get_tensor_key(name, tensor)
        takes_bytes = expected.dtype.itemsize == 1 and expected.dtype != torch.uint8
        check_dtype(name, dtype, (expected.dtype, torch.uint8) if takes_bytes else (expected.dtype,))
        if tuple(shape) != expected.shape:
            raise ValueError(
                f"{name} must have shape {expected.shape} for a {self.layout} tensor of shape {tuple(self.shape)} "
                f"in blocks of {self.format.block}; got {tuple(shape)}"
            )
        if actual_device != device:
            raise ValueError(f"{name} is on {actual_device}, but data is on {device}")
        return tensor.detach() if dtype == expected.dtype else tensor.view(expected.dtype)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def second_level_scale(self) -> torch.Tensor | None:
        """The scale above e4m3 block scales, which broadcasts to a matrix: a scalar, or of shape (rows, 1)."""
        if self.row_scale is None or self.layout == "rebased":
            return self.tensor_scale
        return self.row_scale.unsqueeze(1)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Return the values, in the logical shape. They saturate at `dtype`'s largest finite value."""
        check_dtype("dequantize's result", dtype, (*INPUT_DTYPES, torch.float64))
        return QTensor.dequantize_function(self, dtype)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "QTensor":
        """Return the same bytes on `device`."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device must be a device; got {device!r}. For values in another dtype, call dequantize")

        def move(tensor: torch.Tensor) -> torch.Tensor:
            # PyTorch cannot copy FP4.
            raw = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
            return raw.to(device, non_blocking=non_blocking).view(tensor.dtype)

        tensor_scale, row_scale = (None if t is None else move(t) for t in (self.tensor_scale, self.row_scale))
        return make_qtensor(
            move(self.data), move(self.scale), self.format, self.shape, self.layout, tensor_scale, row_scale
        )

    def __reduce__(self) -> tuple[Callable[..., "QTensor"], tuple[object, ...]]:
        """Store only tensors, strings and integers, which `torch.load(weights_only=True)` reads."""
        data, scale = (t.view(torch.uint8) if t.itemsize == 1 else t for t in (self.data, self.scale))
        return rebuild_qtensor, (data, scale, self.format.code, tuple(self.shape), self.layout, self.tensor_scale)

    def __repr__(self) -> str:
        return f"QTensor(shape={tuple(self.shape)}, {self.format}, layout={self.layout!r}, device='{self.device}')"


def make_qtensor(
    data: torch.Tensor,
    scale: torch.Tensor,
    format: Format,
    shape: torch.Size,
    layout: str,
    tensor_scale: torch.Tensor | None = None,
    row_scale: torch.Tensor | None = None,
) -> QTensor:
    """Build a QTensor from parts that are known to be valid. One-byte parts may stay uint8, and any layout is taken."""
    q = object.__new__(QTensor)
    q.data, q.scale, q.tensor_scale, q.row_scale = data, scale, tensor_scale, row_scale
    q.format, q.shape, q.layout = format, shape, layout
    return q


def rebuild_qtensor(
    data: torch.Tensor,
    scale: torch.Tensor,
    format_code: str,
    shape: tuple[int, ...],
    layout: str,
    tensor_scale: torch.Tensor | None,
) -> QTensor:
    """Unpickle a QTensor, with the constructor's checks. Stored files name this `mxnorm.rebuild_qtensor`."""
    return QTensor(data, scale, Format.from_code(format_code), shape=shape, layout=layout, tensor_scale=tensor_scale)


def _is_size(size: object) -> bool:
    return isinstance(size, int | torch.SymInt) and bool(size >= 0)


# The format's code, the layout, the names of the tensors, and the logical shape's last dimension
type _Context = tuple[str, str, tuple[str, ...], int]


def _flatten(q: QTensor) -> tuple[list[torch.Tensor], _Context]:
    names = tuple(name for name in ("data", "scale", "tensor_scale", "row_scale") if getattr(q, name) is not None)
    return [getattr(q, name) for name in names], (q.format.code, q.layout, names, q.shape[-1])


def _flatten_with_keys(q: QTensor) -> tuple[list[tuple[object, torch.Tensor]], _Context]:
    tensors, context = _flatten(q)
    _, _, names, _ = context
    return list(zip(map(torch_internals.make_attribute_key, names), tensors, strict=True)), context


def _unflatten(leaves: Iterable[torch.Tensor], context: _Context) -> QTensor:
    """The leading dimensions come from `data`, so that they may be dynamic. Leaves need not be tensors."""
    code, layout, names, width = context
    parts = dict(zip(names, leaves, strict=True))
    shape = torch.Size((*getattr(parts["data"], "shape", ())[:-1], width))
    return make_qtensor(format=Format.from_code(code), shape=shape, layout=layout, **parts)


rebuild_qtensor.__module__ = "mxnorm"
torch.serialization.add_safe_globals([rebuild_qtensor])
if torch_internals.register_pytree_node is not None:
    torch_internals.register_pytree_node(
        QTensor, _flatten, _unflatten, serialized_type_name="mxnorm.QTensor", flatten_with_keys_fn=_flatten_with_keys
    )
