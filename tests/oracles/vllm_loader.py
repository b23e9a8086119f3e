"""Loads a checkpoint with vLLM's own config parser, model classes and weight loaders, on a CPU.

Only vLLM's Python files are needed. Its choice of kernels is replaced, so nothing can be computed,
and the parameters are seen as they were loaded, before any kernel repacks them.
"""

import os
import pkgutil
import re
import sys
import tempfile
from unittest import mock

os.environ.update(
    DO_NOT_TRACK="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_LOGGING_LEVEL="ERROR",
    VLLM_PLUGINS="",
)
_scratch = tempfile.TemporaryDirectory()
os.environ.update(VLLM_CACHE_ROOT=_scratch.name, VLLM_CONFIG_ROOT=_scratch.name)

import torch
from vllm import distributed
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import config as experts_config
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, mxfp4, nvfp4, unquantized
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

# A backend for each kind of experts that a GPU would offer, and that pads no matrix.
_EXPERTS = {
    "fp8": fp8.Fp8MoeBackend.TRITON,
    "mxfp8": fp8.Fp8MoeBackend.MARLIN,
    "wna16": int_wna16.WNA16MoEBackend.MARLIN,
    "nvfp4": nvfp4.NvFp4MoeBackend.MARLIN,
    "mxfp4": mxfp4.Mxfp4MoeBackend.NONE,
    "unquantized": unquantized.UnquantizedMoeBackend.TRITON,
}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_UNSET = 0xFF  # As bytes of any float, or of a UE8M0 scale, it is NaN.


class _Kernel:
    """Stands in for any kernel of a linear layer."""

    def __init__(self, *arguments, **keywords):
        pass

    def __getattr__(self, name):
        return mock.MagicMock()


def _stand_in(name):
    """Returns what replaces vLLM's function `name`, or `None` if it chooses no kernel."""
    if (match := re.fullmatch(r"select_(\w+)_moe_backend", name)) and match[1] in _EXPERTS:
        return lambda *arguments, **keywords: (_EXPERTS[match[1]], None)
    if name == "choose_mp_linear_kernel":
        return lambda *arguments, **keywords: _Kernel
    return _Kernel if re.fullmatch(r"init_\w+_linear_kernel", name) else None


def _replace_kernels():
    """Replaces the choosers in every module that has imported one so far."""
    for module in [m for name, m in sys.modules.items() if name.startswith("vllm.model_executor")]:
        for name in [name for name in vars(module) if name.endswith(("_backend", "_kernel"))]:
            if stand_in := _stand_in(name):
                setattr(module, name, stand_in)


def _start():
    """Makes this process a world of one rank, on a platform that refuses no format."""
    registry._run_in_subprocess = lambda function: function()
    platform = type(current_platform)
    platform.check_and_update_config = classmethod(lambda cls, config: None)
    platform.verify_quantization = classmethod(lambda cls, method: None)
    choose_attention = platform.get_attn_backend_cls

    def any_attention(backend, attn_selector_config, **keywords):
        """A CPU has no sparse attention, so its dense one poses as that."""
        path = choose_attention(
            backend, attn_selector_config._replace(use_sparse=False), **keywords
        )
        pkgutil.resolve_name(path).get_impl_cls().is_sparse = attn_selector_config.use_sparse
        return path

    platform.get_attn_backend_cls = staticmethod(any_attention)
    # Multimodal models import it for their images, and its wheels need CUDA.
    for part in ("", ".transforms", ".transforms.functional", ".transforms.v2.functional"):
        sys.modules.setdefault(f"torchvision{part}", mock.MagicMock())
    sys.modules.setdefault("torchvision.transforms.v2", mock.MagicMock())
    # vLLM refuses experts that have no gate matrix unless it is on a GPU.
    experts_config.current_platform = mock.Mock(wraps=current_platform, is_cuda_alike=lambda: True)
    library = get_quantization_config("compressed-tensors")
    library._check_scheme_supported = staticmethod(lambda *arguments, **keywords: True)
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{_scratch.name}/rank", 0, "gloo")
        distributed.initialize_model_parallel()


def load(folder):
    """Returns vLLM's model with a checkpoint's weights. A byte that was not loaded is `_UNSET`."""
    if not torch.distributed.is_initialized():
        _start()
    _replace_kernels()
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "bfloat16"}
    model_config = ModelConfig(str(folder), language_model_only=True, **options)
    config = VllmConfig(model_config=model_config)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        _replace_kernels()
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, model_config)
        for parameter in model.parameters():
            parameter.data.view(-1).view(torch.uint8).fill_(_UNSET)
        model.load_weights(loader.get_all_weights(model_config, model))
    return model


def decoded_parameters(model):
    """Returns a model's parameters by name, with codes and scales decoded to float32 matrices.

    Returns also the names of those that were decoded.
    """
    values, quantized = {}, set()
    for prefix, module in model.named_modules():
        own = {name: p.data for name, p in module.named_parameters(recurse=False)}
        for name in ("weight", "w13_weight", "w2_weight"):
            parts = {key.removeprefix(name): own[key] for key in own if key.startswith(name)}
            if "_scale" in parts or "_scale_inv" in parts:
                own = {key: p for key, p in own.items() if not key.startswith(name)}
                own[name] = _decode(parts, getattr(module, "logical_widths", None))
                quantized.add(f"{prefix}.{name}")
        values |= {f"{prefix}.{name}": p for name, p in own.items()}
    return values, quantized


def _decode(parts, widths):
    """Returns `[..., N, K]` from one matrix's parameters. `widths` has the rows of a fused set."""
    codes, scales = (
        parts.get("_packed", parts.get("")),
        parts.get("_scale_inv", parts.get("_scale")),
    )
    if codes.dtype == torch.int32:
        codes = _nibbles(codes.view(torch.uint8)) - 8
    elif codes.dtype == torch.uint8:
        codes = _E2M1[_nibbles(codes)]
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    values = codes.float() * _spread(scales, codes.shape, widths)
    if "_global_scale" in parts:
        # vLLM keeps one global scale for a fused set and rescales nothing, so they must be equal.
        overall = parts["_global_scale"].reshape(*codes.shape[:-2], -1)
        values = values / overall.amax(-1)[..., None, None]
    return values


def _nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2).long()


def _spread(scales, shape, widths):
    """Repeats each scale over its block of a matrix of `shape`."""
    if scales.ndim < len(shape):  # There is one scale for each matrix of the fused set.
        scales = scales.reshape(*shape[:-2], -1, 1)
        rows = torch.tensor(widths or [shape[-2] // scales.shape[-2]])
    else:
        rows = 1 if scales.shape[-2] == shape[-2] else 128
    scales = scales.repeat_interleave(rows, dim=-2)[..., : shape[-2], :]
    return scales.repeat_interleave(shape[-1] // scales.shape[-1], dim=-1)
