"""What several reports hold. Fields are stored: add to them with defaults, never change them."""

from dataclasses import dataclass, field


@dataclass
class TensorSpec:
    """An input or output. A name in `shape` stands for a dynamic axis."""

    name: str
    dtype: str
    shape: list[int | str]

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass
class Comparison:
    """One output or layer against the reference.

    `error` is the largest difference over the magnitude of the values around it; for integers, the
    share of values that differ. It is None where `problem` says why there is no number.
    """

    name: str
    error: float | None
    tolerance: float
    problem: str = ""
    top1_agreement: float | None = None
    folded: list[str] = field(default_factory=list)  # batch norms folded into this layer
    worst_cosine: float | None = None  # of any sample, in an output of (samples, features)

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.tolerance


@dataclass
class Condition:
    """A rule on the sizes, in Python's notation. Where it is broken, the file fails to run."""

    rule: str
    place: str = ""  # in the model's code

    def __str__(self) -> str:
        return f"{self.rule} (from {self.place})" if self.place else self.rule


@dataclass
class Accuracy:
    """Shares of the labelled samples, from 0 to 1."""

    output: str
    samples: int
    model_top1: float
    artifact_top1: float
    model_top5: float
    artifact_top5: float


@dataclass
class TaskScore:
    """One figure of the task. `model` is None where the model's own answers are the labels."""

    name: str
    model: float | None
    artifact: float
    is_percent: bool = True


@dataclass
class Drawing:
    name: str
    jpeg: str  # in base64


@dataclass
class Task:
    """The task's own figures. The user's pictures go on the page alone, so are no field."""

    scores: list[TaskScore]
    samples: int
    labelled: bool

    def __post_init__(self) -> None:
        self.drawings: list[Drawing] = []  # the worst first


@dataclass
class PaddedOutput:
    """Along `axis`, only so many rows are real as the engine's output `count` says."""

    name: str
    axis: int
    count: str


@dataclass
class KeptInFp32:
    """A node that stays in fp32 in a file of lower precision."""

    name: str
    op: str
    reason: str


@dataclass
class Latency:
    """The median of a few runs, in milliseconds."""

    ms: float
    fp32_ms: float | None
    batch: int
    device: str
    emulated: bool = False  # the file is for a GPU, whose speed this does not tell
