import pytest

from released.test_model_files import DIGESTS, FILES, HERE


@pytest.mark.parametrize("cpu", ["cortex-a53", "max"])
def test_saved_models_give_the_same_bits_as_on_other_devices(emulate, cpu):
    there = emulate(cpu, HERE / "same_bits.py", "cpu", *FILES)
    assert there.stdout.split()[-2:] == DIGESTS, there.stdout
