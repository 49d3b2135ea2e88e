"""Element codes. Round to nearest, ties to even; overflow saturates; the sign of zero is kept."""

import torch

from ..core.formats import Element

_FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def encode_(values: torch.Tensor, element: Element) -> torch.Tensor:
    """One uint8 code for each float32 value, none of which is NaN. Overwrites `values`."""
    if element.is_integer:
        highest = element.max * element.codes_per_unit
        values.mul_(element.codes_per_unit).clamp_(element.lowest_code, highest).round_()
        return values.to(torch.int8).view(torch.uint8)
    if element.is_fp8:
        # PyTorch 2.11's cast does not saturate.
        return values.clamp_(-element.max, element.max).to(_FP8_DTYPES[element.name]).view(torch.uint8)

    sign = (values.view(torch.int32) >> 31).bitwise_and_(1 << (element.bits - 1))
    magnitude = values.abs_().clamp_(max=element.max)
    # Adding 2^23 steps of the value's binade makes the adder round to one step, and leaves the count of
    # steps in the sum's low bits. Subnormals share the step of the lowest binade.
    dropped = 23 - element.mantissa_bits
    lowest = (127 + element.emin) << 23
    anchor = (magnitude.view(torch.int32) & 0x7F800000).clamp_(min=lowest).add_(dropped << 23)
    steps = magnitude.add_(anchor.view(torch.float32)).view(torch.int32)
    codes_below = anchor.sub_(lowest + (dropped << 23)).bitwise_right_shift_(dropped)
    return steps.add_(codes_below).add_(sign).to(torch.uint8)  # keeps the low byte


def decode(codes: torch.Tensor, element: Element) -> torch.Tensor:
    """The float32 value of each uint8 code."""
    if element.is_integer:
        return codes.view(torch.int8).float().mul_(1 / element.codes_per_unit)
    if element.name == "e4m3" and codes.is_cpu and not torch.compiler.is_compiling():
        # As below, and several times faster than the eager cast. Only NaN's code carries into the top exponent bit.
        wide = codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
        return wide.bitwise_or_((wide + 0x80).bitwise_and_(0x4000)).view(torch.float16).float().mul_(2.0**8)
    if element.is_fp8:
        return codes.view(_FP8_DTYPES[element.name]).float()
    # A narrower float's bits, moved into a float16, are its value under float16's exponent bias.
    wide = codes.to(torch.int16)
    sign_bit = 1 << (element.bits - 1)
    sign = (wide & sign_bit).bitwise_left_shift_(16 - element.bits)
    wide.bitwise_and_(sign_bit - 1).bitwise_left_shift_(10 - element.mantissa_bits).bitwise_or_(sign)
    return wide.view(torch.float16).float().mul_(2.0 ** (14 + element.emin))


def pack(codes: torch.Tensor, element: Element) -> torch.Tensor:
    """The stored bytes of contiguous codes. FP4 has two in each, the first in the low half."""
    if element.per_byte == 1:
        return codes
    pairs = codes.view(torch.int16)
    return (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)


def unpack(data: torch.Tensor, element: Element) -> torch.Tensor:
    if element.per_byte == 1:
        return data
    pairs = data.to(torch.int16, memory_format=torch.contiguous_format)
    return (pairs << 4).bitwise_or_(pairs).bitwise_and_(0x0F0F).view(torch.uint8)
