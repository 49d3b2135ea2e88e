"""The torch.library ops and their plan caches. An eager call on plain tensors skips the dispatcher."""

# QTensor.dequantize needs this module wherever a QTensor can be made.
from . import dequantize as dequantize
