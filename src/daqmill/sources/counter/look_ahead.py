"""What the readings after a jump say about it. The kernels of `unwrap.py` decide by these."""

from typing import Any

from daqmill.data.kernel import I64, jitable, kernel

# At least this many readings must agree with a jump, even where a live source cannot wait for more.
FEWEST_ROWS = 8


@jitable
def distance(raw: Any, origin: Any, spare_bits: int) -> Any:
    """The step from `origin` to `raw`, by the shortest way round the counter. Both are int64."""
    return ((raw - origin) << spare_bits) >> spare_bits


@kernel
def is_early(following: I64, value: int, top: int, near: int, spare_bits: int) -> bool:
    """Whether the source goes on from `top`, rather than from `value`."""
    agree = disagree = 0
    was_behind, previous = False, value
    for raw in following:
        behind = distance(raw, value, spare_bits) < -near
        if was_behind and not behind and abs(distance(raw, previous, spare_bits)) <= near:
            break  # the source has come up to `value` step by step
        # Round a narrow counter, rising readings come to lie behind without any step back.
        behind &= was_behind or distance(raw, previous, spare_bits) < -near
        agree += not behind
        disagree += behind and distance(raw, top, spare_bits) >= 0
        was_behind, previous = behind, raw
    return disagree > agree or (agree == 0 and len(following) > 0)


@kernel
def leaps_back(following: I64, value: int, top: int, jump: int, spare_bits: int) -> bool:
    """Whether the source leaps from `value` back to where it was."""
    half, previous = (top - value) // 2, value
    for raw in following:
        leap = distance(raw, previous, spare_bits) > half
        if leap and abs(distance(raw, top, spare_bits)) <= min(jump, half):
            return True
        previous = raw
    return False


@kernel
def stays(following: I64, value: int, top: int, spare_bits: int) -> bool:
    """Whether the next readings all lie closer to `value` than to `top`."""
    for raw in following[:FEWEST_ROWS]:
        if abs(distance(raw, value, spare_bits)) >= abs(distance(raw, top, spare_bits)):
            return False
    return len(following) > 0


@kernel
def is_disorder(following: I64, value: int, back: int, quick: int, spare_bits: int) -> bool:
    """Whether the source steps back again further on, or makes up `back` within `quick` rows.

    A counter that was reset does neither: it covers its earlier range again, at its own pace.
    """
    previous = 0
    for i, raw in enumerate(following):
        place = distance(raw, value, spare_bits)
        again = back // 2 <= place <= previous - back // 4 and previous // 4 <= back
        if again or (place >= back and i < quick):
            return True
        previous = place
    return False
