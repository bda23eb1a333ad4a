"""The quantiser. `quantizer.quantize` calls the steps, each of which has a file."""
