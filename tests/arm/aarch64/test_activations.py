"""The transcendental activations, to the bit."""

import pytest

from operators import activation_bits as bits

WHERE = "cpu", "arm.*", 256


@pytest.mark.parametrize("activation", bits.ACTIVATIONS, ids=bits.label)
def test_accurate_and_float(activation):
    bits.check_defined(activation, *WHERE)
    bits.check_float(activation, "float32", *WHERE)


@pytest.mark.parametrize(("activation", "dtype"), bits.COARSE_CASES[::4], ids=bits.label)
def test_coarse(activation, dtype):
    bits.check_coarse(activation, dtype, *WHERE)
