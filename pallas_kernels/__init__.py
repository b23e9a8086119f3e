"""Fused grouped GEMMs in Pallas. Users reach them through `backend=`; nothing here is public."""

__all__: list[str] = []
