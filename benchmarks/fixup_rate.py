"""Measures how much of each rebased GEMM the fix-up kernel recomputes on SmolLM2-135M, forward and backward.

It needs `transformers`, 16 GB of memory and no GPU: python benchmarks/fixup_rate.py TEXT_FILE
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mxnorm import Format
from mxnorm.reference.rebase import find_flagged_rows

MODEL = "HuggingFaceTB/SmolLM2-135M"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--sequences", type=int, default=4)
parser.add_argument("--length", type=int, default=2048, help="tokens in each sequence")
parser.add_argument(
    "--record", type=Path, help="save the tensors of the layers named by --keep, for test_real_model.py"
)
parser.add_argument("--keep", nargs="*", default=[], metavar="LAYER", help="such as layers.0.self_attn.v_proj")
args = parser.parse_args()


class LayerResult(NamedTuple):
    recomputed_fraction: float  # of the GEMM's output
    weight_numel: int
    name: str


results_by_gemm: dict[str, list[LayerResult]] = defaultdict(list)
recorded: dict[str, tuple[torch.Tensor, ...]] = {}


def count_flagged_rows(name: str, x: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor) -> None:
    x, weight, grad = (tensor.detach().flatten(0, -2).bfloat16() for tensor in (x, weight, grad))
    gemms = {"fprop": (x, weight), "dgrad": (grad, weight.T), "wgrad": (grad.T, x.T)}
    for gemm, operands in gemms.items():
        fraction = sum(find_flagged_rows(operand, Format.get("mxfp8")).float().mean().item() for operand in operands)
        results_by_gemm[gemm].append(LayerResult(fraction, weight.numel(), name))
    if name in args.keep:
        recorded[name] = (x, weight, grad)


def register_grad_hook(name: str, layer: torch.nn.Linear, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
    output.register_hook(partial(count_flagged_rows, name, inputs[0].detach(), layer.weight))


model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
for name, module in model.model.named_modules():
    if isinstance(module, torch.nn.Linear):
        module.register_forward_hook(partial(register_grad_hook, name))
token_count = args.sequences * args.length
text = args.text.read_text("utf-8")[: 20 * token_count]
tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
if len(tokens) < token_count:
    parser.error(f"{args.text} has {len(tokens)} tokens, and {token_count} are needed")
tokens = tokens[:token_count].view(args.sequences, args.length)
model(inputs_embeds=model.get_input_embeddings()(tokens).requires_grad_(), labels=tokens).loss.backward()

for gemm, layers in results_by_gemm.items():
    overall = fmean([layer.recomputed_fraction for layer in layers], [layer.weight_numel for layer in layers])
    flagged_count, worst = sum(layer.recomputed_fraction > 0 for layer in layers), max(layers)
    print(
        f"{gemm}: {flagged_count} of {len(layers)} layers have flagged rows; the fix-up recomputes {overall:.4%} "
        f"of the work, and {worst.recomputed_fraction:.2%} in {worst.name}"
    )
if args.record:
    torch.save(recorded, args.record)
