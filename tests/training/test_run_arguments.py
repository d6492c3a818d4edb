import pytest

import workbench as wb


def test_a_run_needs_an_experiment():
    with pytest.raises(TypeError, match=r"experiment \(3\) must be an Experiment"):
        wb.Run(3)
