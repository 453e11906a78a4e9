"""Small numbers keep their first digits."""

import math

import pytest

from ddqn.digits import number_text


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.00002, "0.00002"),
        (-0.0000213456, "-0.0000213"),
        (1 / 3, "0.333"),
        (0.99999, "1.0"),
        (-0.0, "0.0"),
        (1234.56, "1,234.6"),
        (2.5e-12, "2.5e-12"),
        (3e30, "3e+30"),
        (math.nan, "nan"),
    ],
)
def test_the_first_digits_show(value, text):
    assert number_text(value) == text


def test_a_sign_and_more_decimals():
    assert [number_text(value, 2, signed=True) for value in (3, -0.7)] == ["+3.00", "-0.70"]
