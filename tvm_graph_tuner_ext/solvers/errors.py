"""What the solvers raise. A message is one line: the cause, then the cure."""


class SolverError(ValueError):
    """A problem or a request that the solvers cannot work with."""


class Infeasible(SolverError):
    """Every choice has an infinite cost."""

    def __init__(self, message: str = "the problem is infeasible: every choice costs inf") -> None:
        super().__init__(message)


class TooLarge(SolverError):
    """Dynamic programming needs a larger table than is permitted."""


class NotACut(SolverError):
    """The problem cannot be written as a minimum cut."""
