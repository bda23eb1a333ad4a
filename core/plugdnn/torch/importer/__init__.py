"""A captured PyTorch graph as a plugdnn graph. Each family of ATen operators has its own file."""

from plugdnn.torch.importer import (  # noqa: F401 (they register their converters)
    creation,
    elementwise,
    indexing,
    norms,
    pooling,
    products,
    reductions,
    views,
)
from plugdnn.torch.importer.walk import Imported, import_graph

__all__ = ["Imported", "import_graph"]
