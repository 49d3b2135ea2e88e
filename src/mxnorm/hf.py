"""Importing this lets Transformers save and load a converted model. It needs `transformers`.

`save_pretrained` writes a record of the model's modules to the config's `quantization_config`, and a quantiser converts
them again on loading. Transformers only warns about a quantiser that it does not know, and would load an MXNorm model
as RMSNorm. It does refuse an unknown key in `fusion_config`, so such a model's config has one, which only our quantiser
removes.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Concatenate

import torch

from .models import observers, tensor_parallel, verification
from .models.record import STORED_VERSION, Entry, Record, apply_record, build_record, needs_package
from .nn.linear import QuantizedLinear, SeparateLinear
from .utils.errors import require_transformers

try:
    from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils
    from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
    from transformers.utils.quantization_config import QuantizationConfigMixin
except ImportError:
    require_transformers("mxnorm.hf")
    raise

if TYPE_CHECKING:
    from transformers.utils.loading_report import LoadStateDictInfo

METHOD = "mxnorm"
LOCK = "this model needs the mxnorm package: install it, and `import mxnorm.hf` before loading"


def _update_config(model: PreTrainedModel) -> Record:
    """Make the model's config describe its modules as they are now, and return that description."""
    record = build_record(model)
    if not record["modules"] and not any(_has_record(each) or _is_locked(each) for each in _list_configs(model.config)):
        return record
    # Other models may share the config. The memo maps each nested config to its copy too.
    memo: dict[int, object] = {}
    copy.deepcopy(model.config, memo)
    for module in model.modules():
        if "config" in vars(module) and id(module.config) in memo:
            vars(module)["config"] = memo[id(module.config)]
    for config in _list_configs(model.config):
        _unlock(config)
        if _has_record(config):
            del config.quantization_config
        # An auto class may load the text model alone, from a nested config.
        if needs_package(record) and (config is model.config or config is model.config.get_text_config(decoder=True)):
            config.fusion_config = {**(getattr(config, "fusion_config", None) or {}), LOCK: False}
    if record["modules"] and getattr(model.config, "quantization_config", None) is None:
        model.config.quantization_config = {"quant_method": METHOD, **record}
    return record


def _update_configs(root: torch.nn.Module) -> None:
    """Update the outermost models in `root`, for programs that save the config and the state dict separately."""
    if isinstance(root, PreTrainedModel):
        _update_config(root)
    else:
        for child in root.children():
            _update_configs(child)


def _wrap_save_pretrained[**Options](
    save: Callable[Concatenate[PreTrainedModel, Options], None],
) -> Callable[Concatenate[PreTrainedModel, Options], None]:
    """A module cannot find the models that contain it, so every model checks its own modules when it is saved."""

    @functools.wraps(save)
    def save_pretrained(model: PreTrainedModel, /, *args: Options.args, **kwargs: Options.kwargs) -> None:
        record = _update_config(model)
        if record["modules"] and not _has_record(model.config):
            raise ValueError(
                "model has mxnorm's modules and another library's quantization_config: only one can be saved"
            )
        if any(entry["frozen"] for entry in record["modules"]):
            # Restoring a family's original format may concatenate weights, and would do the same to codes and scales.
            bound = inspect.signature(save).bind(model, *args, **kwargs)
            bound.arguments["save_original_format"] = False
            return save(*bound.args, **bound.kwargs)
        return save(model, *args, **kwargs)

    return save_pretrained


def _list_configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), PreTrainedConfig):
            yield from _list_configs(inner)


def _has_record(config: PreTrainedConfig) -> bool:
    record = getattr(config, "quantization_config", None)
    return isinstance(record, _Config) or (isinstance(record, dict) and record.get("quant_method") == METHOD)


def _is_locked(config: PreTrainedConfig) -> bool:
    return LOCK in (getattr(config, "fusion_config", None) or {})


def _unlock(config: PreTrainedConfig) -> None:
    if _is_locked(config):
        config.fusion_config = {name: value for name, value in config.fusion_config.items() if name != LOCK}
        if not config.fusion_config:
            del config.fusion_config


@register_quantization_config(METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(
        self, version: int, modules: list[Entry], submodels: dict[str, str] | None = None, **_: object
    ) -> None:
        if version > STORED_VERSION:
            raise ValueError(f"this model was saved by a newer mxnorm, in stored version {version}: upgrade mxnorm")
        self.quant_method = METHOD  # type: ignore[assignment]
        self.version, self.modules, self.submodels = version, modules, submodels

    def to_record(self) -> Record:
        record: Record = {"version": self.version, "modules": self.modules}
        if self.submodels is not None:
            record["submodels"] = self.submodels
        return record


@register_quantizer(METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: _Config

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """A hook that gets the config before `fusion_config` is read."""
        for each in _list_configs(config):
            _unlock(each)
        return config

    update_tp_plan = update_attn_implementation  # the same hook in Transformers 5.17

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str] | None = None, **_: object
    ) -> None:
        apply_record(model, self.quantization_config.to_record())
        self._frozen_buffers = verification.list_frozen_buffers(model)
        for path in checkpoint_files or () if self._frozen_buffers else ():
            verification.check_stored_dtypes(modeling_utils.load_state_dict(path, map_location="meta"))
        for name, layer in model.named_modules():
            if isinstance(layer, QuantizedLinear) and layer.is_frozen:
                # Transformers must neither initialise a frozen weight nor tie it to the embedding.
                vars(layer.weight)["_is_hf_initialized"] = True
                model.all_tied_weights_keys.pop(f"{name}.weight", None)

        # The quantiser's own hooks are not told which keys were missing.
        def check_keys(info: "LoadStateDictInfo") -> None:
            try:
                verification.check_keys(self._frozen_buffers, info.missing_and_mismatched(), info.unexpected_keys)
            except ValueError:
                info.mismatched_keys.clear()  # or Transformers replaces the error with one that names no tensor
                raise
            del vars(model)["_adjust_missing_and_unexpected_keys"]
            model._adjust_missing_and_unexpected_keys(info)

        vars(model)["_adjust_missing_and_unexpected_keys"] = check_keys

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> PreTrainedModel:
        verification.check_loaded_buffers(model, self._frozen_buffers)
        mesh = model._device_mesh if (model._tp_size or 1) > 1 else None
        for name, layer in model.named_modules():
            if isinstance(layer, SeparateLinear) and mesh is not None:
                if layer.is_frozen:
                    tensor_parallel.shard_frozen_layer(name, layer, model.tp_plan, mesh)
                else:
                    tensor_parallel.record_shard(layer)
        # Trainer and casts refuse a model that is marked as quantised, and this one has ordinary parameters.
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(model).pop(name, None)
        for config in _list_configs(model.config):
            vars(config).pop("_is_quantized", None)
        _update_config(model)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


PreTrainedModel.save_pretrained = _wrap_save_pretrained(PreTrainedModel.save_pretrained)  # type: ignore[method-assign, assignment]
observers.OBSERVERS.append(_update_configs)
