"""How a score or a value is printed."""

from decimal import Decimal


def number_text(value: float, decimals: int = 1, *, signed: bool = False) -> str:
    """1,234.5 with so many `decimals`. Below 1 its first three digits show: 0.0000213."""
    sign = "+" if signed else ""
    if value and not 1e-9 <= abs(value) < 1e15:
        return f"{value:{sign}.3g}"
    if abs(value) < 1:
        decimals = max(decimals, -int(Decimal(f"{value:.3g}").as_tuple().exponent))
    return f"{value:{sign}z,.{decimals}f}"
