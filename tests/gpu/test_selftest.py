import json

import pytest

from jitgemm.cli import main
from jitgemm.kernels import EVERY_FAMILY


@pytest.mark.timeout(900)
def test_two_thousand_seeded_cases_are_exact(capsys):
    status = main(["selftest", "--cases", "2000", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert not report["failures"], "\n".join(map(json.dumps, report["failures"][:20]))
    assert (status, report["states"]) == (0, {"right": max(2000, report["cases"])})
    assert set(report["families"]) == set(EVERY_FAMILY) - {"wgmma" if report["verdicts"] else "tcgen05"}
    assert [pair["state"] in ("right", "refused") for pair in report["pairs"]] == [True] * 12
