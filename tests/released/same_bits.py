"""Prints a digest of saved models' results, in a process that cannot import PyTorch or ONNX.

python same_bits.py DEVICE MODEL...
"""

import hashlib
import sys

import numpy as np


def images(count):
    """From integers alone, so that they are the same with every NumPy."""
    hashed = np.arange(count * 3 * 32 * 32, dtype=np.uint64) ** 2 * 2654435761 % 1021
    return ((hashed.astype(np.float32) - 510) / 256).reshape(count, 3, 32, 32)


if __name__ == "__main__":
    sys.modules.update(torch=None, onnx=None)
    import plugdnn as dnn

    for path in sys.argv[2:]:
        model, x = dnn.load(path, sys.argv[1]), images(3)
        algorithms = [name for step in model.explain(x).steps for name in step.algorithms]
        assert model.exact and not [name for name in algorithms if name.startswith("reference")]
        print(hashlib.sha256(model(x).tobytes()).hexdigest()[:16])
