"""COCO's mean average precision, by pycocotools."""

import contextlib
import io
from typing import Any

import numpy as np

from ..load._annotations import Objects
from ..report import TaskScore
from ..runtimes._backend import Arrays
from ._metric import Metric

_COCO_DETECTIONS = 100  # of a class in a picture


def objects_in(answer: Arrays) -> tuple[Objects, np.ndarray]:
    """With their scores. A box without an area overlaps nothing, not even itself."""
    boxes, scores, labels = (answer[n][: answer["count"]] for n in ("boxes", "scores", "labels"))
    real = (boxes[:, 2:] > boxes[:, :2]).all(1)
    return Objects(boxes[real], labels[real]), scores[real]


class MeanAveragePrecision(Metric):
    def __init__(self) -> None:
        self._rows: dict[str, list[dict[str, Any]]] = {"truth": [], "model": [], "artifact": []}
        self._pictures, self._most, self._labelled = 0, _COCO_DETECTIONS, False

    def add(self, model: Arrays, artifact: Arrays, truth: Objects | None) -> float:
        from pycocotools import mask

        self._pictures, self._labelled = self._pictures + 1, truth is not None
        (own, own_scores), (other, other_scores) = objects_in(model), objects_in(artifact)
        if truth is None:
            truth, self._most = own, max(self._most, len(model["scores"]))
        self._keep("truth", truth, np.ones(len(truth.labels)))
        self._keep("model", own, own_scores)
        self._keep("artifact", other, other_scores)
        if not (len(own.labels) and len(other.labels)):
            return float(len(own.labels) + len(other.labels))
        overlaps = mask.iou(_sized(own.boxes), _sized(other.boxes), [0] * len(other.labels))
        overlaps *= own.labels[:, None] == other.labels
        return float(sum((1 - overlaps.max(axis)).sum() for axis in (0, 1))) + 1e-9

    def _keep(self, side: str, objects: Objects, scores: np.ndarray) -> None:
        rows = self._rows[side]
        for index, box in enumerate(_sized(objects.boxes).tolist()):
            row = {"id": len(rows) + 1, "image_id": self._pictures, "score": float(scores[index])}
            row |= {"category_id": int(objects.labels[index]), "area": box[2] * box[3]}
            rows.append(
                row | {"bbox": box, "iscrowd": int(objects.crowds[index : index + 1].any())}
            )

    def scores(self) -> list[TaskScore]:
        if not any(not row["iscrowd"] for row in self._rows["truth"]):
            return []
        artifact = self._precisions("artifact")
        model = self._precisions("model") if self._labelled else [None, None]
        return [TaskScore(*each) for each in zip(("mAP", "mAP50"), model, artifact, strict=True)]

    def drops(self, subsets: np.ndarray) -> tuple[str, np.ndarray]:
        """Against the model's answers, it estimates the drop on many more pictures.

        Much of that is in rare classes, and a class of one object loses all or nothing. So each
        gets one more object, which fares as all objects do on average.
        """
        found, objects = self._by_class("artifact", subsets)
        if self._labelled:
            lost = self._by_class("model", subsets)[0] - found
        else:
            lost = objects * (1 - found)
            lost = (lost + lost.sum(0) / np.maximum(objects.sum(0), 1)) / (objects + 1)
        return "mAP", 100 * (lost * (objects > 0)).sum(0) / np.maximum((objects > 0).sum(0), 1)

    def _by_class(self, side: str, subsets: np.ndarray) -> np.ndarray:
        """pycocotools' average precisions, and the objects, by class and subset."""
        result = self._matched(side)
        by_class: dict[int, list[Any]] = {label: [] for label in result.params.catIds}
        for match in filter(None, result.evalImgs):
            by_class[match["category_id"]].append(match)
        recalls = result.params.recThrs
        found = [_precisions_of(own, subsets, recalls) for own in by_class.values()]
        return np.reshape(found, (-1, 2, len(subsets))).swapaxes(0, 1)

    def _precisions(self, side: str) -> list[Any]:
        result = self._matched(side)
        with contextlib.redirect_stdout(io.StringIO()):
            result.accumulate()
        precision = result.eval["precision"]  # by IoU first, and -1 for a class that is absent
        return [100 * float(x[x >= 0].mean()) for x in (precision, precision[0])]

    def _matched(self, side: str) -> Any:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        def data_set(rows: list[dict[str, Any]]) -> Any:
            found = COCO()
            found.dataset = {
                "images": [{"id": number + 1} for number in range(self._pictures)],
                "categories": [{"id": n} for n in {row["category_id"] for row in rows}],
                "annotations": rows,
            }
            found.createIndex()
            return found

        with contextlib.redirect_stdout(io.StringIO()):
            result = COCOeval(data_set(self._rows["truth"]), data_set(self._rows[side]), "bbox")
            result.params.maxDets, result.params.areaRng = [self._most], [[0, np.inf]]
            result.evaluate()
        return result


def _precisions_of(matches: list[Any], subsets: np.ndarray, recalls: np.ndarray) -> np.ndarray:
    """A class's average precision and objects in each subset, from its matches in each picture."""
    inside = subsets[:, [match["image_id"] - 1 for match in matches]]
    objects = inside @ np.array([np.sum(match["gtIgnore"] == 0) for match in matches])
    order = np.argsort(-np.concatenate([match["dtScores"] for match in matches]), kind="stable")
    hits, ignored = (
        np.concatenate([match[key] for match in matches], 1)[:, order] > 0
        for key in ("dtMatches", "dtIgnore")
    )
    owners = np.repeat(np.arange(len(matches)), [len(match["dtIds"]) for match in matches])[order]
    found = np.zeros(len(subsets))
    for index in np.flatnonzero(objects):
        counted = inside[index, owners] & ~ignored
        true = (hits & counted).cumsum(1)
        precision = np.pad(true / np.maximum(counted.cumsum(1), 1), [(0, 0), (0, 1)])
        best = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        places = [np.searchsorted(row, recalls) for row in true / objects[index]]
        found[index] = np.take_along_axis(best, np.array(places), 1).mean()
    return np.stack([found, objects])


def _sized(corners: np.ndarray) -> np.ndarray:
    return np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], 1, dtype=np.float64)
