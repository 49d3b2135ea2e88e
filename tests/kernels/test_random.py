"""Seeded random calls of the kernels, against the reference.

A seed fixes every compile-time parameter of a kernel. Its cases differ in row count and values.
MXNORM_RANDOM_CASES=10000 makes a long run, for a GPU.
"""

import math
import os
import random

import pytest
import torch
from support import (
    DEVICE,
    DTYPES,
    HAS_GPU,
    POWER_OF_TWO_FORMATS,
    assert_same_bytes,
    assert_same_values,
    check_norm_quantize,
    get_best_layout,
    make_extreme_values,
    make_transposed_copy,
    poison_allocator,
    quantize_with_reference,
)

import mxnorm
from mxnorm import Format, Norm
from mxnorm.core.formats import BLOCKS, FORMATS

CASES = int(os.environ.get("MXNORM_RANDOM_CASES", 96))
CASES_PER_SEED = 2 if CASES < 1000 else 20
MAX_ELEMENTS = 2**19 if HAS_GPU else 2**13

STRIDES = {
    "contiguous": lambda x: x,
    "a slice": lambda x: torch.cat([x, x], -1)[..., x.shape[-1] :],
    "misaligned": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
}


class CaseSampler(random.Random):
    def choose(self, *choices):
        return self.choice(choices)

    def sample_size(self, max_size):
        return int(math.exp(self.uniform(0, math.log(max(1, max_size) + 1))))

    def sample_format(self):
        if self.random() < 0.5:
            return self.choose(*FORMATS.values())
        format = self.choose(self.choose(*FORMATS), self.choose(*POWER_OF_TWO_FORMATS))
        return Format.get(format, block=self.choose(*BLOCKS), square=self.choose(False, False, True))

    def sample_shapes(self, multiple):
        """Yield shapes that have the same width and number of dimensions."""
        width, dimensions = multiple * self.sample_size(MAX_ELEMENTS // 8 // multiple), self.choose(1, 2, 2, 2, 2, 3, 4)
        for _ in range(CASES_PER_SEED):
            shape = [width]
            for _ in range(dimensions - 1):
                shape.insert(0, self.sample_size(MAX_ELEMENTS // math.prod(shape)))
            yield shape

    def sample_factory(self, make_values):
        """Return a function from a shape to a tensor, with a fixed dtype and stride pattern."""
        dtype, strides = self.choose(*DTYPES), STRIDES[self.choose("contiguous", "contiguous", *STRIDES)]
        return lambda shape: strides(make_values(math.prod(shape[:-1]), shape[-1], dtype).view(shape))

    def sample_tensor_scale(self, format):
        return self.choose(None, None, 0.01, torch.tensor(3.0, device=DEVICE)) if format.has_tensor_scale else None


def make_activations(rows, width, dtype):
    """Return heavy-tailed rows of many magnitudes, 2% of which contain a NaN."""
    x = torch.randn(rows, width) * torch.randn(rows, width).exp() * 2.0 ** torch.randint(-12, 4, (rows, 1))
    x[torch.rand(rows) < 0.02, 0] = math.nan
    return x.to(DEVICE, dtype)


def check_random_norms(sampler):
    norm, format = (
        sampler.choose(Norm("rms"), Norm("mx", sampler.choose(1, 2), sampler.choose(*BLOCKS))),
        sampler.sample_format(),
    )
    make_x, make_weight, make_residual = (sampler.sample_factory(make_activations) for _ in range(3))
    has_weight, has_residual, in_place = (sampler.random() < probability for probability in (0.7, 0.4, 0.5))
    rowwise, columnwise = sampler.choose((True, False), (True, False), (True, True), (False, True))
    options = {
        "eps": sampler.choose(1e-6, 1e-5, 0.0),
        "weight_offset": sampler.choose(0.0, 1.0) * has_weight,
        "layout": sampler.choose("compact", get_best_layout(format)),
        "tensor_scale": sampler.sample_tensor_scale(format),
        "keep_normed": sampler.choose(False, True),
        "round_first": sampler.choose(False, True),
        "sm_margin": sampler.choose(0, 0, 0, 2),
    }
    for shape in sampler.sample_shapes(norm.block if norm.kind == "mx" else sampler.choose(1, 8, 32)):
        residual = make_residual(shape) if has_residual else None
        options |= {"residual": residual, "residual_out": residual if in_place else None}
        weight = make_weight(shape[-1:]) if has_weight else None
        check_norm_quantize(
            make_x(shape), weight, norm=norm, format=format, rowwise=rowwise, columnwise=columnwise, **options
        )


def check_random_quantizations(sampler):
    format, make_x, call = (
        sampler.sample_format(),
        sampler.sample_factory(make_extreme_values),
        sampler.choose("rows", "both", "fake"),
    )
    options = {
        "layout": sampler.choose("compact", get_best_layout(format)),
        "tensor_scale": sampler.sample_tensor_scale(format),
    }
    dtype = sampler.choose(*DTYPES)
    for x in map(make_x, sampler.sample_shapes(sampler.choose(1, 8, 32))):
        expected = quantize_with_reference(x, format, **options)
        with mxnorm.backend("reference"):
            values = expected.dequantize(x.dtype if call == "fake" else dtype)
        if call == "fake":
            assert_same_values(mxnorm.fake_quantize(x, format, tensor_scale=options["tensor_scale"]), values)
        elif call == "rows":
            assert_same_bytes(q := mxnorm.quantize(x, format, **options), expected)
            assert_same_values(q.dequantize(dtype), values)
        else:
            rows, columns = mxnorm.quantize_both(x, format, **options)
            assert_same_bytes(rows, expected)
            assert_same_bytes(columns, quantize_with_reference(make_transposed_copy(x), format, **options))


@pytest.mark.parametrize("seed", range(math.ceil(CASES / CASES_PER_SEED)))
def test_random_calls(kernels, seed, request):
    if seed % 4 == 0:
        request.getfixturevalue("large_input_schedule")
    torch.manual_seed(seed)
    poison_allocator()
    (check_random_norms, check_random_quantizations)[seed % 2](CaseSampler(seed))
