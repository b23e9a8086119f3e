"""The Flax NNX modules. Nothing else in jmoe imports Flax."""

__all__: list[str] = []
