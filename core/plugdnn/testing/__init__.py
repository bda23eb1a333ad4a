"""The conformance suite: point `check` at an algorithm, and it is held to the reference.

from plugdnn import testing

def test_direct():
    testing.check("mine.conv.direct", dims=[2], dtypes=["float32"], guard_pages=True)
"""

from plugdnn.testing.cases import Array, Case
from plugdnn.testing.domain import Domain
from plugdnn.testing.suite import Report, check, check_case

__all__ = ["Array", "Case", "Domain", "Report", "check", "check_case"]
