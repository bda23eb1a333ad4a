"""The conformance suite on the operators between the layers."""

import pytest

from plugdnn import testing
from plugdnn.testing.auxiliary_draws import OPERATORS


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_reference_passes_its_own_draws(operator):
    report = testing.check(f"reference.{operator}.numpy", cases=8, guard_pages=True)
    assert report.runs["call"] == report.runs["other batch"] == 8
