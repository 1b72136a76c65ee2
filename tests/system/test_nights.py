"""The short form of the month of nights."""

import nights
import pytest


@pytest.mark.slow
def test_a_line_lives_through_bad_nights_and_is_restored_in_a_clone(tmp_path, capsys):
    assert nights.play(tmp_path, short=True) == []
    assert "harmful" in capsys.readouterr().out
