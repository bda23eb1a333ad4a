"""torch.compile(model, backend="plugdnn"), for float inference."""

from plugdnn.torch.compiler.compiled_graph import backend

__all__ = ["backend"]
