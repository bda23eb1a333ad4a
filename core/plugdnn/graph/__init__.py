"""Whole networks: importer -> graph -> passes -> (quantiser) -> schedule -> launches.

This layer uses only `plugdnn` and `plugdnn.backend`. It names no device, and holds no kernel.
"""
