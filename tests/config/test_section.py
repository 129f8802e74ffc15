from functools import cached_property

from daqmill.section import Section


class Board(Section):
    channels: int = 4
    gain: int = 2

    @cached_property
    def names(self):
        return [f"channel {number}" for number in range(self.channels)]


def test_a_cached_property_is_no_part_of_a_loop_over_a_table():
    """Other threads cache properties while one goes through the keys."""
    board = Board()
    for _ in board:
        assert len(board.names) == 4
    assert dict(board) == {"channels": 4, "gain": 2}
