"""Counts work, so that it ends at the same point on any machine."""


class OutOfSteps(Exception):
    """The work was not done, since it would cost too much."""


class Steps:
    def __init__(self, left: int) -> None:
        self.left = left
        self.spent = 0

    def spend(self, count: int) -> None:
        """Before the work that it pays for."""
        if count > self.left:
            raise OutOfSteps
        self.left -= count
        self.spent += count
