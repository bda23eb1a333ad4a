"""Rewrites that make a graph faster and leave its results as they are, up to rounding.

None knows a device, so a graph that has been through them runs anywhere. Running them again on
their own result, or on one in which the quantiser has changed dtypes, is harmless.
"""

from collections.abc import Callable

from plugdnn.graph.ir import Graph, Rule, rewrite
from plugdnn.graph.passes import (
    activations,
    affine,
    attention,
    chains,
    concatenation,
    constants,
    conversions,
    duplicates,
    epilogues,
    integer_products,
    merging,
    norms,
    padding,
    products,
    upsampling,
    views,
)

_MOST_ROUNDS = 32


def optimize(graph: Graph) -> Graph:
    graph = _settle(graph)
    graph = _settle(graph, activations.recognise, *norms.RULES, padding.fold)
    graph = _settle(graph, attention.recognise, integer_products.take_quantised_operands)
    graph = _settle(graph, constants.dequantise_the_rest, padding.expand, conversions.into_reader)
    graph = _settle(graph, affine.fold, upsampling.fold)
    graph = _settle(graph, affine.fold, epilogues.fuse, epilogues.residual_into_norm)
    graph = merging.merge_products(graph)
    graph = _settle(graph, conversions.into_reader, conversions.into_writer, chains.fuse)
    return concatenation.nest_prefixes(merging.merge_factors(graph))


def _settle(graph: Graph, *rules: Rule) -> Graph:
    """Apply these rules, and those that only ever tidy up, until nothing changes."""
    tidying = (constants.fold, constants.inline_scalars, views.simplify, products.simplify)
    steps: list[Callable[[Graph], Graph]] = [
        lambda graph: rewrite(graph, *tidying, conversions.through_views, *rules),
        duplicates.merge,
    ]
    for _ in range(_MOST_ROUNDS):
        before = graph
        for step in steps:
            graph = step(graph)
        if graph is before:
            break
    return graph
