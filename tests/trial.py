"""The kernels of the tcgen05 self-test, as parameters for the tests that compile them or run them on the host."""

import pytest

from jitgemm.spec.target import CARDS
from jitgemm.tuning.selftest_trial import trial_subjects

# Of each variant's four forms, the one that is not lengthy.
_QUICK_FORMS = (1, 2, 3, 0, 3, 3, 1, 2, 1, 2)


def tcgen05_trial():
    return [
        pytest.param(
            subject,
            id=f"{index // 4}{'-swapped' * subject.config.swap_ab}{'-pair' * (subject.fewest_sms == 2)}",
            marks=() if index % 4 == _QUICK_FORMS[index // 4] else pytest.mark.lengthy,
        )
        for index, subject in enumerate(trial_subjects(CARDS["b200"]))
    ]
