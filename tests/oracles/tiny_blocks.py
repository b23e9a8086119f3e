"""Finds, in models whose MoE block is not one plain module, the part that a jmoe layer computes."""

import functools

from torch_helpers import torch


class Part(torch.nn.Module):
    """Some modules of a model, and the function of the tokens that they compute together."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(x)


def _gemma_branch(layer):
    names = "router", "pre_feedforward_layernorm_2", "experts", "post_feedforward_layernorm_2"
    modules = {name: getattr(layer, name) for name in names}

    def branch(x):
        router, before, experts, after = modules.values()
        _, weights, ids = router(x := x.flatten(0, -2))
        return after(experts(before(x), ids, weights))

    return Part(branch, **modules)


def _for_token_type(block, is_image):
    """Returns ERNIE-VL's block as it is for text or for images."""
    own = block.vision_moe if is_image else block.text_moe
    return Part(
        lambda x: block(x, torch.full(x.shape[:-1], int(is_image))),
        gate=own.gate,
        experts=own.experts,
        shared_experts=block.shared_experts,
    )


def by_index(model, named):
    """Returns the `named` modules that have experts as jmoe's layers, under jmoe's indices."""
    found, text = {}, model.config.get_text_config()
    for name, module in named:
        index = int(next(part for part in name.split(".") if part.isdigit()))
        if name.endswith("text_moe"):
            block = model.get_submodule(name.rpartition(".")[0])
            found[index] = _for_token_type(block, False)
            found[index + text.num_hidden_layers] = _for_token_type(block, True)
        elif hasattr(module, "post_feedforward_layernorm_2"):
            found[index] = _gemma_branch(module)
        elif hasattr(getattr(module, "gate", None), "router_mlp"):  # ZAYA, after a state of zeros.
            zeros = torch.zeros(text.router_hidden_size)
            call = functools.partial(module, prev_router_hidden_states=zeros)
            found[index] = Part(call, gate=module.gate, experts=module.experts)
        elif "decoder." in name and model.config.is_encoder_decoder:
            found[index + 2] = module
        else:
            found[index] = module
    return dict(sorted(found.items()))


def _sum_of_experts(experts, tokens, _, weights):
    scale = 1 - experts.moe_token_dropout
    each = (experts[f"expert_{e}"](tokens) * weights[:, e, None] for e in range(weights.shape[1]))
    return scale * sum(each)


def mended(model):
    """Makes NLLB sum its experts under its router's weights `[T, E]`, as its paper defines.

    transformers 5.27.1 takes a one-hot mask for expert ids there, and runs only experts 0 and 1.
    It also sets the bias of ZAYA's last choice to -1 as it loads a model, so that starts out so.
    """
    for module in model.modules():
        if type(module).__name__ == "NllbMoeExperts":
            module.forward = functools.partial(_sum_of_experts, module)
        elif type(module).__name__ == "ZayaRouter":
            module.balancing_biases[-1] = -1
    return model
