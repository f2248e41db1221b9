"""How fast artifacts run. A stored format."""

from dataclasses import dataclass, field

from ._base import Report
from ._sections import Bar, Row, Section

_SLOWEST = 10


@dataclass
class Timing:
    """Milliseconds for one batch. The latency is that of a whole call, with its transfers."""

    batch: int
    runs: int
    median_ms: float
    p99_ms: float
    compute_ms: float
    upload_ms: float
    download_ms: float
    samples_per_second: float


@dataclass
class LayerTime:
    """One layer's time, and its share of all layers'."""

    name: str
    op: str
    ms: float
    share: float


@dataclass
class ArtifactProfile:
    """The timings of one file or engine."""

    artifact: str
    backend: str
    device: str
    precision: str
    timings: list[Timing] = field(default_factory=list)
    layers: list[LayerTime] = field(default_factory=list)  # at the last batch size, slowest first


@dataclass(repr=False)
class ProfileReport(Report):
    """What `profile` returns."""

    artifacts: list[ArtifactProfile]
    notes: list[str] = field(default_factory=list)

    def _subject(self) -> str:
        return ", ".join(profile.artifact for profile in self.artifacts)

    def _sections(self) -> list[Section]:
        pairs = [(timing, profile) for profile in self.artifacts for timing in profile.timings]
        pairs.sort(key=lambda pair: pair[0].batch)
        columns = ["Batch", "Artifact", "Median ms", "99th percentile", "Compute", "Upload"]
        columns += ["Download", "Samples/s", "Runs"]
        rows, bars = [], []
        for t, profile in pairs:
            moves = [f"{ms:.3f}" if ms else "" for ms in (t.upload_ms, t.download_ms)]
            times = [*(f"{ms:.3f}" for ms in (t.median_ms, t.p99_ms, t.compute_ms)), *moves]
            rate = f"{t.samples_per_second:,.1f}"
            rows.append(Row([str(t.batch), profile.artifact, *times, rate, str(t.runs)]))
            label = f"{profile.artifact}, batch {t.batch}"
            bars.append(Bar(label, t.samples_per_second, f"{rate} samples/s"))
        places = dict.fromkeys(f"{p.backend} on {p.device}" for p in self.artifacts)
        found = [
            Section(
                "Speed", "; ".join(places), "", columns, rows, self.notes, bars=bars, whole=True
            )
        ]
        for profile in (profile for profile in self.artifacts if profile.layers):
            slowest = profile.layers[:_SLOWEST]
            rows = [Row([x.name, x.op, f"{x.ms:.3f}", f"{x.share:.1%}"]) for x in slowest]
            summary = f"{profile.artifact} ({profile.precision}), batch {profile.timings[-1].batch}"
            bars = [Bar(layer.name, layer.ms, f"{layer.ms:.3f} ms") for layer in slowest]
            columns = ["Layer", "Operator", "ms", "Share"]
            found.append(
                Section("Slowest layers", summary, "", columns, rows, bars=bars, whole=True)
            )
        return found
