"""What Python and the C headers must agree on, by name."""

import pytest

from plugdnn_onednn_like.x86 import blocking, geometry, machine


@pytest.mark.parametrize(
    ("struct", "fields"),
    [
        ("axis", geometry.StridedAxis._fields),
        ("convolution", geometry.Geometry._fields),
        ("repeat", ("count", *geometry.Repeat._fields[1:])),  # A tuple has a `count` already.
        ("product", blocking.Product._fields),
    ],
)
def test_tuples_fill_their_structs_in_order(struct, fields):
    declared = machine.current().module.ffi.typeof(f"struct {struct}").fields
    assert tuple(name for name, _ in declared) == fields
