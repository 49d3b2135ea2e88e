"""Runs under torchrun with two CPU processes, and writes each scenario's relative errors against one process."""

import itertools
import json
import os
import sys
import traceback
from pathlib import Path

import torch
from hf_models import make_small_config, make_small_model, make_tokens, run_model, transformers
from layer_model import Block, compute_relative_error

import mxnorm
import mxnorm.hf

SCENARIOS = [
    *("-".join(parts) for parts in itertools.product(("converted", "frozen"), ("mxfp8", "nvfp4"))),
    *("frozen-fp8_block128", "rebased-mxfp8", "converted_after_loading-nvfp4", "collective"),
]


def load_model(directory, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, **options)


def compare_with_one_process(scenario, directory):
    stage, recipe = scenario.split("-")
    torch.manual_seed(0)
    config = make_small_config("qwen2")
    config.hidden_size, config.intermediate_size, config.head_dim, config.num_hidden_layers = 128, 256, 64, 1
    config.layer_types = config.layer_types[:1]
    model = make_small_model(config=config)
    is_converted_late = stage == "converted_after_loading"
    if not is_converted_late:
        mxnorm.convert(model, norm="mx", recipe=recipe)
    if stage in ("frozen", "rebased"):
        mxnorm.freeze(model, rebase=stage == "rebased")
    model.save_pretrained(directory / "model")
    torch.distributed.barrier()
    parallel = load_model(directory / "model", distributed_config=transformers.DistributedConfig(tp_size=2))
    for each in (model, parallel) if is_converted_late else ():
        mxnorm.convert(each, norm="rms", recipe=recipe)
    outputs = []
    for each in (parallel, model):
        embeddings = model.get_input_embeddings()(make_tokens()).detach().requires_grad_()
        training_logits = each(inputs_embeds=embeddings).logits
        training_logits.sin().sum().backward()
        generated = each.generate(make_tokens()[:1, :4], do_sample=False, min_new_tokens=3, max_new_tokens=3)
        outputs.append([run_model(each), training_logits, embeddings.grad, generated])
    parallel.save_pretrained(directory / "again")
    torch.distributed.barrier()
    outputs[0].append(run_model(load_model(directory / "again")))
    outputs[1].append(run_model(model))
    return [compute_relative_error(actual, expected.double()) for actual, expected in zip(*outputs, strict=True)]


def compare_after_all_reduce():
    block = Block("rms", device="cpu")
    with torch.no_grad():
        y = block.norm(torch.randn(8, 128))
        torch.distributed.all_reduce(y)
        return [compute_relative_error(block.q(y), block.q(y.clone()).double())]


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    output_directory, results = Path(sys.argv[1]), {}
    for name in SCENARIOS:
        try:
            is_model = name != "collective"
            results[name] = (
                compare_with_one_process(name, output_directory / name) if is_model else compare_after_all_reduce()
            )
        except Exception:
            results[name] = traceback.format_exc()
    (output_directory / f"{os.environ['RANK']}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()
