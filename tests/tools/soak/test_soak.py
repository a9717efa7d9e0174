"""A short soak. `python -m tests.tools.soak --help` gives the method.

It goes on beyond the length that it is given, until all that it must exercise has happened.
"""

import sys

import pytest

from tests.tools.peers.names import needs_hosts_file
from tests.tools.soak.run import soak

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    needs_hosts_file,
    pytest.mark.timeout(240),
]


def test_the_ledger_balances_once_everything_has_restarted(tmp_path):
    report = soak(requests=3000, limit=200, seed=1, folder=tmp_path)
    assert not report.problems, "\n".join(report.problems[:10])
    assert report.figures["audited"] == report.figures["requests"] >= 3000
