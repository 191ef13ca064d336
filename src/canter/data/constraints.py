"""A limit on an info key, as the user writes it."""

import math
import re
from typing import NamedTuple

from canter.errors import UsageError

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_MEASURE = re.compile(r"(sum|mean) ?\(([^()]+)\)|([^()]+)", re.IGNORECASE)
_FORMS = '"fill_rate >= 0.97", "sum(cost) <= 25" or "mean(speed) <= 3"'


class Constraint(NamedTuple):
    """A limit on the mean, over episodes, of one number from each.

    Attributes:
        over: How an episode's steps give that number: their `"sum"`, their `"mean"`, or else the value at the `"end"`.
        sign: 1 for an upper limit, and -1 for a lower one.
    """

    text: str
    key: str
    over: str
    sign: int
    is_strict: bool
    limit: float

    @classmethod
    def parse(cls, text: object) -> "Constraint":
        parts = re.split("([<>]=?|≤|≥)", text) if isinstance(text, str) else []
        if len(parts) == 3:
            left, relation, right = (part.strip() for part in parts)
            sign = 1 if relation[0] in "<≤" else -1
            if re.fullmatch(_NUMBER, left):
                left, right, sign = right, left, -sign
            if (measure := _MEASURE.fullmatch(left)) and re.fullmatch(_NUMBER, right) and math.isfinite(float(right)):
                key, over = (measure[2] or measure[3]).strip(), (measure[1] or "end").lower()
                return cls(str(text), key, over, sign, relation in ("<", ">"), float(right))
        raise UsageError(
            f"A constraint compares one key of the env's info with a plain number, as in {_FORMS}, not {text!r}."
        )

    @property
    def measure(self) -> str:
        """The name under which each episode's number is logged."""
        return self.key if self.over == "end" else f"{self.over}({self.key})"

    def excess(self, value: float) -> float:
        """How far a value is past the limit. Within it, this is negative."""
        return self.sign * (value - self.limit)

    def allows(self, value: float) -> bool:
        return self.excess(value) < 0 or (self.excess(value) == 0 and not self.is_strict)
