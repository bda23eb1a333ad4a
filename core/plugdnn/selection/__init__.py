"""Which algorithm runs a problem, and why: objections, ranks and the search."""
