"""The operators between a network's layers. None has weights to pack."""
