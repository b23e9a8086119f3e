"""The implementations of the grouped products, behind one protocol."""

__all__: list[str] = []
