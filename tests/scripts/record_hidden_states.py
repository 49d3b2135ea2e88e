"""Record the inputs and weights of SmolLM2-135M's norms. Requires `transformers`.

The defaults produce src/mxnorm/bench/data/smollm2_norms.pt. For a larger recording, which test_real_model.py can read:

python tests/scripts/record_hidden_states.py OUT.pt --text FILE --tokens 256 --every 1
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"
SENTENCE = "Each block of 32 values shares one scale, which is a power of two."

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("--text", type=Path, help="by default, one built-in sentence")
parser.add_argument("--tokens", type=int, default=16)
parser.add_argument("--every", type=int, default=10, help="keep one norm in this many")
args = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
norms = {module: name for name, module in model.named_modules() if name.endswith("norm")}
recorded = {}


def record_input(module, inputs):
    (hidden_states,) = inputs
    recorded[norms[module]] = (hidden_states[0].clone(), module.weight.detach().clone())


for module in list(norms)[:: args.every]:
    module.register_forward_pre_hook(record_input)
text = args.text.read_text("utf-8")[:100_000] if args.text else SENTENCE
tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
with torch.no_grad():
    model(tokens[:, : args.tokens])
torch.save(recorded, args.out)
