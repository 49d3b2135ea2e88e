"""`mxnorm bench --op model`: its providers, configurations, verification, output and argument errors."""

import json
from functools import partial

import pytest
import torch
from support import invoke_cli, needs_gpu

import mxnorm
from mxnorm.bench import model_configs, model_providers, model_steps, timing

transformers = pytest.importorskip("transformers")

CPU = torch.device("cpu")
SMALL_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 64,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


@pytest.fixture(autouse=True)
def shorten_timing(monkeypatch):
    """No test depends on the accuracy of a time, or on the copy bandwidth."""
    monkeypatch.setattr(timing, "ROUND_COUNT", 1)
    monkeypatch.setattr(timing, "measure_copy_bandwidth", lambda device: 1.0)


def write_config(directory, model_type="llama", **values):
    (directory / "config.json").write_text(json.dumps({"model_type": model_type, **SMALL_SIZES, **values}))
    return str(directory)


@pytest.fixture
def run_benchmark(tmp_path):
    """Returns the printed output, the JSON report, and its steps by provider and mode."""

    def run_command(*arguments, exit_code=0, device="cpu", **config):
        common = ("--model", write_config(tmp_path, **config), "--shape", "2x16", "--json", tmp_path / "out.json")
        result = invoke_cli("bench", "--op", "model", "--device", device, *common, *arguments)
        assert result.exit_code == exit_code, result.output
        report = json.loads((tmp_path / "out.json").read_text())
        return result.output, report, {f"{row['provider']} {row['mode']}": row for row in report["models"][0]["steps"]}

    return run_command


def test_times_every_provider(run_benchmark):
    pytest.importorskip("torchao")
    output, report, steps = run_benchmark("--profile", attention_dropout=0.5)
    assert list(steps) == [f"{provider} eager" for provider in model_providers.PROVIDERS]
    if "only supports per-tensor scaling" in (steps["rowwise eager"]["reason"] or ""):
        pytest.skip("this version of PyTorch has no row-wise float8 GEMM on the CPU")
    assert report["versions"]["transformers"] == transformers.__version__
    for name, step in steps.items():
        assert step["status"] == "ok", step["reason"]
        assert step["tokens_per_second"] == pytest.approx(32e6 / step["microseconds"])
        assert step["speedup"] == pytest.approx(steps["bfloat16 eager"]["microseconds"] / step["microseconds"])
        assert (step["relative_errors"]["gradients"] > 0) == (name != "bfloat16 eager")
        assert bool(step["profile"]) == (name == "mxnorm eager")
    assert steps["tensorwise eager"]["relative_errors"] != steps["rowwise eager"]["relative_errors"]
    assert "aten::_fused_adamw_" in [kernel["name"] for kernel in steps["mxnorm eager"]["profile"]]
    assert steps["mxnorm eager"]["profile"][0]["name"] in output


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text", "phi3"])
def test_stacked_layers_compute_the_models_hidden_states(tmp_path, model_type):
    model = model_providers.build_base_model(model_configs.load_config(write_config(tmp_path, model_type), 2), CPU)
    tokens = model_steps.sample_tokens(model, (2, 8))
    step = model_steps.LayerStackStep(model, model_steps.record_stack_inputs(model, tokens))
    assert torch.equal(model.model.norm(step.run_forward()), model.model(tokens, use_cache=False).last_hidden_state)


def test_layers_only_omits_the_embedding_loss_and_optimizer(run_benchmark):
    _, report, steps = run_benchmark("--layers-only", "--peer", "none", "--profile")
    assert report["models"][0]["layers_only"]
    assert list(steps["mxnorm eager"]["relative_errors"]) == ["output", "gradients"]
    assert steps["mxnorm eager"]["speedup"] is None
    operators = " ".join(kernel["name"] for kernel in steps["mxnorm eager"]["profile"])
    assert [name for name in ("attention", "embedding", "nll_loss", "adamw") if name in operators] == ["attention"]


def test_warm_cache_compiles_one_graph_for_all_layers_and_times_nothing(run_benchmark, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    output, _, steps = run_benchmark("--warm-cache", "bfloat16", "--mode", "compiled", "--layers", 2)
    assert len(graphs) == 1
    assert {name: step["microseconds"] for name, step in steps.items()} == {"bfloat16 compiled": None}
    assert "was not timed" in output


@needs_gpu
def test_measures_memory_and_host_time(run_benchmark):
    _, _, steps = run_benchmark("--mode", "eager", "--peer", "bfloat16", device="cuda")
    for step in steps.values():
        assert 0 < step["activation_bytes"] < step["peak_bytes"]
        assert step["host_microseconds"] > 0


@pytest.mark.parametrize("factor", [2.0, float("nan")])
def test_a_wrong_gradient_is_not_timed(run_benchmark, monkeypatch, factor):
    def scale_gradient(model, format):
        model.model.norm.register_full_backward_hook(lambda _, grad_input, __: (grad_input[0] * factor,))

    monkeypatch.setattr(model_providers, "_convert_without_fusion", scale_gradient)
    output, _, steps = run_benchmark("--peer", "unfused", exit_code=1)
    assert (steps["unfused eager"]["status"], steps["unfused eager"]["microseconds"]) == ("wrong", None)
    assert steps["mxnorm eager"]["microseconds"] > 0
    assert "unfused eager is wrong: the relative error of its gradients" in output


def test_a_provider_that_cannot_run_is_reported(run_benchmark):
    pytest.importorskip("torchao")
    output, _, steps = run_benchmark("--peer", "torchao", hidden_size=72)
    assert [step["status"] for step in steps.values()] == ["ok", "failed", "failed"]
    assert "rowwise eager did not run" in output
    assert "multiples of 16" in steps["rowwise eager"]["reason"]


def test_providers_share_parameters_that_a_step_does_not_change(tmp_path):
    base_model = model_providers.build_base_model(model_configs.load_config(write_config(tmp_path), None), CPU)
    expected = [parameter.clone() for parameter in base_model.parameters()]
    optimizer, tokens = model_steps.create_optimizer(base_model), model_steps.sample_tokens(base_model, (1, 8))
    for provider in ("mxnorm", "unfused"):
        model = model_providers.build_provider_model(base_model, provider, "eager", "mxfp8")
        assert set(model.parameters()) == set(base_model.parameters())
        assert isinstance(model.model.layers[0].mlp.up_proj, mxnorm.nn.Linear)
        assert isinstance(model.model.layers[0].input_layernorm, mxnorm.nn.RMSNorm) == (provider == "mxnorm")
        model_steps.ModelStep(model, tokens, optimizer)()
    assert type(base_model.model.layers[0].mlp.up_proj) is torch.nn.Linear
    assert len(optimizer.state) == len(expected)
    assert all(map(torch.equal, base_model.parameters(), expected))


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("llama-3-8b", 8_030_261_248),
        ("llama-3.2-1b", 1_235_814_400),
        ("smollm2-360m", 361_821_120),
        ("qwen3-1.7b", 1_720_574_976),
        ("gemma-3-1b", 999_885_952),
        ("phi-3-mini", 3_821_079_552),
    ],
)
def test_presets_have_the_published_parameter_counts(preset, expected):
    model = model_providers.build_base_model(model_configs.load_config(preset, None), torch.device("meta"))
    assert model.num_parameters() == expected
    assert model.config._attn_implementation == "sdpa"


def test_layers_repeats_the_layer_types(tmp_path):
    layer_types = ["sliding_attention", "full_attention"]
    source = write_config(tmp_path, "gemma2", num_hidden_layers=2, layer_types=layer_types)
    assert model_configs.load_config(source, 3).layer_types == [*layer_types, layer_types[0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--op model --model absent", "--model must be a preset"),
        ("--op model --layers 0", "--layers must be at least 1"),
        ("--op model --shape 2x4x8", "BATCHxLENGTH"),
        ("--op model --shape 2x1", "LENGTH of at least 2"),
        ("--op model --mode graph", "--mode must be one of"),
        ("--op model --peer liger", "--peer must be one of"),
        ("--op model --warm-cache torchao", "--warm-cache must be one of"),
        ("--op model --op layer", "cannot be combined"),
        ("--op model --dtype float16", "cannot be combined"),
        ("--op layer --profile", "apply to --op model"),
    ],
)
def test_bad_arguments(arguments, message):
    result = invoke_cli("bench", *arguments.split())
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not valid JSON"),
        ("[]", "must hold a JSON object"),
        ('{"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}', "that Transformers implements"),
        ('{"model_type": "vit"}', "has no causal language model"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "is not a valid configuration"),
    ],
)
def test_bad_config_files(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=f"--model .*{message}"):
        model_configs.load_config(str(tmp_path / "config.json"), None)
