"""Looks through the wrappers that PEFT puts around the parts of an MoE module.

A wrapper holds the original module as `base_layer`, and its factors by the name of their adapter.
Neither torch nor PEFT is imported here.
"""

import copy
import re
from collections.abc import Iterable
from typing import Any

from jmoe.interop.lora.factors import Lora

Module = Any  # A `torch.nn.Module`.

_FACTOR = re.compile(r"\.lora_[AB]\.[^.]+\.weight$")
_WRAPPED = re.compile(r"\.(base_layer|original_module)(?=\.)")
_REMEDY = "merge it into the model first, as PEFT's merge_and_unload() does"


def base_model(model: Module) -> Module:
    """Returns the transformers model inside a `PeftModel`, or else `model`."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def without_wrappers(state: dict[str, Any]) -> dict[str, Any]:
    """Returns a `state_dict` without LoRA's factors, under the names that it has without PEFT."""
    return {_WRAPPED.sub("", name): x for name, x in state.items() if not _FACTOR.search(name)}


def only_parts(layer: Module, names: Iterable[str]) -> Module:
    """Returns a view of a decoder layer with only the modules that hold the tensors `names`."""
    view, own = copy.copy(layer), {name.partition(".")[0] for name in names}
    for kind in ("_modules", "_parameters"):
        vars(view)[kind] = {name: part for name, part in vars(layer)[kind].items() if name in own}
    return view


def has_wrappers(module: Module) -> bool:
    """Returns whether PEFT has wrapped any part of a module in LoRA."""
    return any(map(_is_wrapper, module.modules()))


def unwrapped(module: Module) -> Module:
    """Returns the module inside any wrappers."""
    while _is_wrapper(module):
        module = module.base_layer
    return module


def find_tensors(module: Module, names: Iterable[str]) -> tuple[list[Any], list[Lora]]:
    """Returns the named tensors of a module, and the factors that are now active on them."""
    tensors, loras = [], []
    for name in names:
        *path, attribute = name.split(".")
        owner = module
        for step in path:
            owner = getattr(unwrapped(owner), step)
        while _is_wrapper(owner):
            if getattr(owner, "parameter_name", "weight") == attribute:
                loras += _active_factors(name, owner)
            owner = owner.base_layer
        tensors.append(getattr(owner, attribute))
    return tensors, loras


def check_all_used(module: Module, names: Iterable[str]) -> None:
    """Requires that a module has no parameter besides the tensors `names` and their factors."""
    known = set(names)
    for name, part in module.named_modules():
        if _is_wrapper(part):
            target = f"{_WRAPPED.sub('', name + '.')}{getattr(part, 'parameter_name', 'weight')}"
            foreign = [] if target in known else [f"{name}.lora_A"]
        elif "parametrizations" in name.split("."):  # Reading a tensor applies these.
            continue
        else:
            own = (f"{name}.{key}".lstrip(".") for key, _ in part.named_parameters(recurse=False))
            foreign = [n for n in own if not _FACTOR.search(n) and _WRAPPED.sub("", n) not in known]
        if foreign:
            raise ValueError(
                f"{type(module).__name__} has the parameter {foreign[0]!r}, which jmoe would "
                f"ignore, since it applies only PEFT's LoRA on the matrices; {_REMEDY}"
            )


def check_no_dropout(module: Module) -> None:
    """Requires that a module's own parts drop nothing out. `find_tensors` checks an adapter's."""
    for name, part in module.named_modules():
        is_own = type(part).__name__ == "Dropout" and "lora_dropout" not in name
        if is_own and part.training and part.p:
            raise ValueError(
                f"{type(module).__name__} has the dropout {name!r} of {part.p}, which jmoe does "
                "not apply; set its p to 0, or call model.eval()"
            )


def _is_wrapper(module: Module) -> bool:
    return {"base_layer", "lora_A"} <= module._modules.keys() and hasattr(module, "active_adapters")


def _active_factors(name: str, wrapper: Module) -> list[Lora]:
    """Returns the factors that the wrapper's own `forward` would apply."""
    if wrapper.disable_adapters and wrapper.merged:
        wrapper.unmerge()
    if wrapper.disable_adapters or wrapper.merged:
        return []
    hooks = wrapper._forward_pre_hooks.values()
    if any("adapter_names" in getattr(hook, "keywords", {}) for hook in hooks):
        raise ValueError(
            f"adapter_names= gives each sequence its own adapter of {name!r}, and jmoe applies one "
            "to the whole batch; call set_adapter(), and run each adapter's sequences apart"
        )
    is_stacked = getattr(wrapper, "num_experts", 1) > 1
    is_transposed = is_stacked and not getattr(wrapper, "_did_swap_in_out_features", False)
    loras = []
    for adapter in (each for each in wrapper.active_adapters if each in wrapper.lora_A):
        a, b, dropout = (x[adapter] for x in (wrapper.lora_A, wrapper.lora_B, wrapper.lora_dropout))
        if adapter in getattr(wrapper, "lora_variant", {}) or b.bias is not None:
            raise ValueError(
                f"the adapter {adapter!r} of {name!r} is a variant of LoRA, such as DoRA or one "
                f"with a bias, and jmoe applies only plain LoRA; {_REMEDY}"
            )
        if dropout.training and getattr(dropout, "p", 0):
            raise ValueError(
                f"the adapter {adapter!r} of {name!r} has lora_dropout={dropout.p}, which jmoe "
                "does not apply; train with lora_dropout=0, or call model.eval()"
            )
        loras.append(Lora(name, a.weight, b.weight, float(wrapper.scaling[adapter]), is_transposed))
    return loras
