"""What holds of every planted flaw and its mended twin."""

import pytest

from relayer_sagas.testing import explore, replay


def found_and_mended(flawed, mended, options, **arguments):
    """The flaw shows with `options`, and only with them. Returns its report."""
    report = explore(flawed, **arguments, **options)
    assert not report.ok and "The shortest order" in report, report
    with pytest.raises(AssertionError) as raised:
        replay(flawed, report.steps, **arguments)
    assert str(raised.value).partition("\n")[0] == report.problem.partition("\n")[0]
    if options:
        assert explore(flawed, **arguments).ok
    twin = explore(mended, **arguments, **options)
    assert twin.ok and twin.exhaustive, twin
    return report
