"""The kernels of the tcgen05 self-test, as parameters for the tests that compile them or run them on the host."""

import pytest

from jitgemm.selftest.trial import trial_subjects
from jitgemm.spec.target import CARDS

# For each variant, one of its four forms: alone, a pair, swapped, or both.
_QUICK_FORMS = dict(enumerate((1, 2, 3, 0, 3, 3, 1, 2, 1, 2)))


def tcgen05_trial(quick_variants=_QUICK_FORMS):
    """All are lengthy but for one form of each of `quick_variants`."""
    quick = {4 * variant + _QUICK_FORMS[variant] for variant in quick_variants}
    return [
        pytest.param(
            subject,
            id=f"{index // 4}{'-swapped' * subject.config.swap_ab}{'-pair' * (subject.fewest_sms == 2)}",
            marks=() if index in quick else pytest.mark.lengthy,
        )
        for index, subject in enumerate(trial_subjects(CARDS["b200"]))
    ]
