"""Finds the pictures that a YOLO data.yaml or COCO's JSON describes."""

import json
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..core._errors import ExportError, explained, listing
from ..core._files import existing_file
from ._images import Listing, is_picture, list_pictures

ENDINGS = (".yaml", ".yml", ".json")
_SPLITS = ("val", "valid", "validation", "test", "train")  # the best first


def is_description(path: Path) -> bool:
    return path.suffix.lower() in ENDINGS and not path.is_dir()


def list_data_set(path: Path) -> Listing:
    if not is_description(path):
        return list_pictures(path)
    content = described(path)
    return _of_coco(path, content) if is_coco(path) else _of_yolo(path, content)


def is_coco(path: Path) -> bool:
    return is_description(path) and path.suffix.lower() == ".json"


def read_text(path: Path) -> str:
    """Also as Windows saves it."""
    raw = path.read_bytes()
    try:
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")


def described(path: Path) -> Any:
    stamp = existing_file(path, "data file").stat()
    return _parsed(path.resolve(), stamp.st_mtime_ns, stamp.st_size)


@lru_cache(1)
def _parsed(path: Path, changed: int, size: int) -> Any:
    import yaml

    kind = "JSON" if is_coco(path) else "YAML"
    with explained(
        f"{path} is not valid {kind}", "Mend it, or give the folder that holds the pictures."
    ):
        try:
            return (json.loads if is_coco(path) else yaml.safe_load)(read_text(path))
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise ExportError(
                f"{path} is not valid YAML: {error.problem}, in line {line}."
            ) from None


def _of_yolo(path: Path, content: Any) -> Listing:
    split = next((s for s in _SPLITS if isinstance(content, dict) and content.get(s)), None)
    if split is None:
        raise ExportError(
            f"{path} is no YOLO data.yaml: it names no val, test or train pictures. Give one that "
            "does, or the folder that holds the pictures."
        )
    root = _as_path(content.get("path") or "")
    roots = [path.parent / root, path.parent.parent / root, root, path.parent]
    found = Listing([], [], [], [f"The {split} split of {path} was read."])
    for entry in content[split] if isinstance(content[split], list) else [content[split]]:
        # Some tools write "../valid/images" for a folder that lies beside the file.
        names = _as_path(entry), _as_path(str(entry).removeprefix("../").removeprefix("..\\"))
        place = _first(path, entry, (root / name for name in names for root in roots))
        if place.is_dir():
            found.files += list_pictures(place).files
            continue
        for line in filter(None, map(str.strip, read_text(place).splitlines())):
            tried = (root / _as_path(line) for root in (place.parent, *roots))
            found.files.append(str(_first(place, line, tried)))
    if not found.files:
        raise ExportError(f"The {split} split of {path} has no pictures.")
    return found


def _of_coco(path: Path, content: Any) -> Listing:
    entries = content.get("images") if isinstance(content, dict) else None
    if not (isinstance(entries, list) and entries) or not all(
        isinstance(entry, dict) and {"id", "file_name"} <= entry.keys() for entry in entries
    ):
        raise ExportError(
            f"{path} is not COCO's JSON: it has no list of images, each with an id and a "
            "file_name. Give such a file, or the folder that holds the pictures."
        )
    split = path.stem.rpartition("_")[2]  # as in annotations/instances_val2017.json
    folders = [
        home / inside
        for home in (path.parent, path.parent.parent)
        for inside in (split, f"images/{split}", "", "images", "data", "JPEGImages")
    ]
    files = []
    for name in (_as_path(entry["file_name"]) for entry in entries):
        tried = (folder / part for part in (name, name.name) for folder in folders)
        files.append(str(_first(path, name, tried)))
    if others := [file for file in files if not is_picture(file)]:
        raise ExportError(f"{path} names {listing(others)}, which Pillow does not read.")
    return Listing(files, [], [], [])


def _as_path(text: object) -> Path:
    return Path(str(text).strip().replace("\\", "/")).expanduser()


def _first(source: Path, name: object, tried: Iterable[Path]) -> Path:
    missing = []
    for path in tried:
        if path.exists():
            return path
        missing.append(str(path))
    raise ExportError(
        f"{source} names {name}, which is none of {listing(list(dict.fromkeys(missing)))}. Correct "
        "the path, or move the pictures there."
    )
