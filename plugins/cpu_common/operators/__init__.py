"""The operators between the layers. Each binds a job for the header of the same name."""

from collections.abc import Callable

from plugdnn.backend import Algorithm

from ..job import KernelModule
from .attention import Attention, Softmax
from .elementwise import Elementwise
from .gather import Gather
from .images import Pool, Resize
from .normalize import Normalize
from .reduce import Reduce


def operator_algorithms(
    plugin: str,
    load: Callable[[], KernelModule],
    unavailable: Callable[[], str | None],
    attention: type[Attention] = Attention,
) -> list[Algorithm]:
    families = (Elementwise, Pool, Reduce, Resize, Normalize, Softmax, attention, Gather)
    return [
        family(f"{plugin}.{family.__name__.lower()}.tiles", load, unavailable)
        for family in families
    ]
