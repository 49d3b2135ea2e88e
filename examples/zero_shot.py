"""Scores a model with lm-evaluation-harness, as saved and then converted. It needs `lm-eval` and `accelerate`.

python examples/zero_shot.py HuggingFaceTB/SmolLM2-135M --norm rms --format mxfp4 --task arc_easy
"""

import argparse

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table
from transformers import AutoModelForCausalLM, AutoTokenizer

import mxnorm
import mxnorm.hf

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model")
parser.add_argument("--norm", required=True, choices=["rms", "mx"], help="the one that the model was trained with")
parser.add_argument("--format", default="mxfp8")
parser.add_argument("--task", required=True, action="append")
parser.add_argument("--include-path", help="a directory of custom tasks' YAML files")
options = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(options.model).to("cuda" if torch.cuda.is_available() else "cpu")
tokenizer, tasks = AutoTokenizer.from_pretrained(options.model), TaskManager(include_path=options.include_path)


def print_scores(title: str) -> None:
    harness_model = HFLM(pretrained=model, tokenizer=tokenizer, batch_size=8)
    print(title, make_table(lm_eval.simple_evaluate(harness_model, tasks=options.task, task_manager=tasks)), sep="\n")


print_scores("As saved")
mxnorm.convert(model, norm=options.norm, recipe=options.format)
print_scores(f"In {options.format}")
