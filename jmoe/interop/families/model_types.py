"""What jmoe knows of a `model_type` apart from its layers: other names, and reasons to refuse."""

# From a name that published checkpoints use to the family that transformers reads them as.
PUBLISHED_NAMES = {"kimi_k2": "deepseek_v3", "nllb-moe": "nllb_moe", "step3p5": "step3p7"}

# The families of transformers whose layers `jmoe.MoE` cannot compute. Each reason follows
# "because" in the error, and is listed in docs/families.md.
REFUSED = {
    "doge": "its experts are single neurons, which are retrieved by product keys",
    "vitpose_backbone": "it has no router, and the caller names one expert for each image",
}

# A program may register a family that a later release builds in, and must keep working then. So
# only the names of the first release need `overwrite=True`.
FIRST_RELEASE = frozenset(
    """afmoe dbrx deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dots1 ernie4_5_moe flex_olmo
    glm4_moe glm4_moe_lite glm_moe_dsa gpt_oss granitemoe granitemoehybrid granitemoeshared
    hunyuan_v1_moe jamba lfm2_moe llama4 minimax minimax_m2 mixtral nemotron_h olmoe phimoe
    qwen2_moe qwen3_5_moe qwen3_moe qwen3_next""".split()  # noqa: SIM905
)

# What transformers 5.27.1 saves in place of a family's `layer_prefix`. It undoes the renaming of
# Kimi K2.5's vision blocks in the decoder too.
SAVED_LAYER_PREFIXES = {"kimi_k25": "blocks.{layer}."}
