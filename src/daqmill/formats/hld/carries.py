"""The repair of trigger numbers whose low 16 bits wrap without a carry into the top 8.

Boards with a 16-bit counter never carry. Old MDC boards carry one trigger late, and so count
0x2bffff, 0x2b0000, 0x2c0001.
"""

from daqmill.data.kernel import I64, Out, inline, kernel

LOW_BITS = 16
_LOW_WRAP, _LOW_MASK, _NUMBER_MASK = 1 << LOW_BITS, (1 << LOW_BITS) - 1, 0xFFFFFF
# A carry is missing if it would make a step back into a step forward of at most this many triggers.
# That allows for lost triggers, and takes few resets of a 24-bit counter for a wrap.
_LONGEST_STEP = 4096

# The state is the latest number as it was read, the top bits that lack carries, and how many.
FIRST_STATE = (-1, -1, 0)


@inline
def is_same_trigger(one: int, other: int) -> bool:
    """Whether the numbers of two subevents agree, except for carries that one of them lacks."""
    may_lack_carries = min(one, other) < _LOW_WRAP or one & _LOW_MASK == 0
    return one == other or ((one ^ other) & _LOW_MASK == 0 and may_lack_carries)


@kernel
def add_missing_carries(numbers: Out[I64], state: Out[I64]) -> bool:
    """Repair the numbers in place. Returns whether they show a counter that never carries."""
    previous, stuck_top, carries = state
    never_carries = False
    for i in range(len(numbers)):
        number = numbers[i]
        top, step = number >> LOW_BITS, number - previous
        if step >= 0 and not carries:  # This is nearly every number of a sound counter.
            previous = number
            continue
        if top == previous >> LOW_BITS and step <= _LONGEST_STEP - _LOW_WRAP:
            stuck_top, carries = top, carries + 1 if top == stuck_top else 1
        elif carries and top == stuck_top == previous >> LOW_BITS:
            carries -= step >= _LOW_WRAP - _LONGEST_STEP  # A late row is from before the wrap.
        elif carries and top != stuck_top:
            repaired = previous + carries * _LOW_WRAP
            if (number - repaired + _LONGEST_STEP) & _NUMBER_MASK <= 2 * _LONGEST_STEP:
                carries = 0  # The board has caught up.
        if carries and top == stuck_top:
            numbers[i] = (number + carries * _LOW_WRAP) & _NUMBER_MASK
            never_carries |= number & _LOW_MASK != 0
        previous = number
    state[0], state[1], state[2] = previous, stuck_top, carries
    return never_carries
