"""From a model and its batches to a graph, and the checks that say when that graph is right."""
