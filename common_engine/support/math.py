"""Integer arithmetic that many modules share."""


def cdiv(dividend: int, divisor: int) -> int:
    """Divides, and rounds up."""
    return -(-dividend // divisor)


def next_power_of_2(number: int) -> int:
    """Returns the lowest power of two that is at least `number`. Triton's own takes several microseconds a call."""
    return 1 << max(number - 1, 0).bit_length()
