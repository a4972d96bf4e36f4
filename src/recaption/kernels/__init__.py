"""Back ends: the arithmetic of a quantized model, behind one small protocol."""

__all__: list[str] = []
