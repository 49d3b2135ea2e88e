"""Our layer for Transformers' Conv1D. Import it only when a model has one."""

from transformers.pytorch_utils import Conv1D as TransformersConv1D

from ..nn.linear import SeparateLinear


class Conv1D(SeparateLinear, TransformersConv1D):
    """GPT-2's linear layer, whose weight has shape (in_features, out_features)."""

    is_weight_transposed = True

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, recipe={self.recipe})"
