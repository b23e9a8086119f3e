"""The sizes and routing of real models' MoE layers, by the names that the benchmarks accept."""

import jmoe
from jmoe.routing import TopK


def _config(h: int, i: int, e: int, routing: TopK, **others: object) -> jmoe.MoEConfig:
    """Returns the config of `e` experts with hidden size `h` and intermediate size `i`."""
    return jmoe.MoEConfig(
        hidden_size=h, intermediate_size=i, num_experts=e, routing=routing, **others
    )


SHAPES = {
    "qwen3": _config(2048, 768, 128, TopK(8)),  # Qwen3-30B-A3B
    "deepseek": _config(  # DeepSeek-V3, without its shared expert
        7168, 2048, 256, TopK(8, score="sigmoid", num_groups=8, top_groups=4, group_score="top2")
    ),
    "mixtral": _config(4096, 14336, 8, TopK(2)),  # Mixtral-8x7B
    "gpt_oss": _config(  # gpt-oss-20b
        2880, 2880, 32, TopK(4), activation="gpt_oss", expert_bias=True
    ),
    "granite": _config(1024, 512, 32, TopK(8)),  # granite-3.1-1b-a400m
    "tiny": _config(128, 64, 4, TopK(2)),
}
