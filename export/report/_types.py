"""What several reports hold. Fields are stored: add to them with defaults, never change them."""

from dataclasses import dataclass, field


@dataclass
class TensorSpec:
    name: str
    dtype: str
    shape: list[int | str]  # a name stands for a dynamic axis

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass
class Comparison:
    """One output or layer against the reference.

    `error` is the largest difference over the reference's largest magnitude; for integers, the
    share of values that differ. It is None where `problem` says why there is no number.
    """

    name: str
    error: float | None
    tolerance: float
    problem: str = ""
    top1_agreement: float | None = None
    folded: list[str] = field(default_factory=list)  # batch norms folded into this layer

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.tolerance
