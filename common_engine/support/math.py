"""Integer arithmetic that many modules share."""


def cdiv(dividend: int, divisor: int) -> int:
    """Divides, and rounds up."""
    return -(-dividend // divisor)
