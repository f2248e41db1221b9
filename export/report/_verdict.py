"""What a report leads with: passed or not, the task's figure, the size and the latency."""

from collections.abc import Sequence

from ._sections import TONES, Section, count_text, size_text
from ._types import Accuracy, Comparison, Latency, Task, TaskScore

_PROFILE = "Run trainops profile where it will serve"


def verdict(subject: str, status: str) -> Section:
    return Section("Verdict", f"{status}: {subject}", TONES.get(status, "warn"))


def task_scores(task: Task) -> Section:
    def text(score: TaskScore) -> str:
        form = ".2f" if score.is_percent else ".6g"
        own = "" if score.model is None else f" {score.model:{form}} in the model and"
        return f"{score.name}{own} {score.artifact:{form}} in the file"

    labels = "their labels" if task.labelled else "the model's own answers"
    basis = f"on {count_text(task.samples, 'sample')}, against {labels}"
    return Section("Task", f"{', '.join(map(text, task.scores))}, {basis}")


def task_figures(accuracy: Accuracy | None, outputs: Sequence[Comparison]) -> list[Section]:
    if accuracy:
        figure = (
            f"top-1 {accuracy.model_top1:.2%} in the model and {accuracy.artifact_top1:.2%} in the "
            f"file, top-5 {accuracy.model_top5:.2%} and {accuracy.artifact_top5:.2%}, of "
            f"{accuracy.output} on {count_text(accuracy.samples, 'labelled sample')}"
        )
        return [Section("Accuracy", figure)]
    for scores in (output for output in outputs if output.top1_agreement is not None):
        figure = (
            f"{scores.name} has the model's top-1 on {scores.top1_agreement:.2%} of the samples, "
            f"and a cosine of {scores.worst_cosine or 0:.6f} or more"
        )
        return [Section("Agreement", figure)]
    return []


def costs(size: int | None, fp32_size: int | None, latency: Latency | None) -> list[Section]:
    """`fp32_size` is that of the weights, for a file that has them in another precision."""
    beside = "" if fp32_size is None else f", beside {size_text(fp32_size)} in fp32"
    found = [] if size is None else [Section("Size", size_text(size) + beside)]
    if latency:
        beside = "" if latency.fp32_ms is None else f", beside {latency.fp32_ms:.3g} ms in fp32"
        where = f"at batch {latency.batch} on {latency.device}"
        where += f", which only emulates this file. {_PROFILE}" * latency.emulated
        is_slower = not latency.emulated and latency.ms > (latency.fp32_ms or latency.ms)
        where += ", so it is no faster" * is_slower
        found.append(
            Section("Latency", f"{latency.ms:.3g} ms{beside}, {where}", "warn" * is_slower)
        )
    elif found and fp32_size is not None:
        found.append(Section("Latency", f"not measured. {_PROFILE}"))
    return found
