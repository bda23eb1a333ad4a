"""The offline autotuner: it times descriptors, and writes the catalogue and the cost model."""
