"""The JSON and XML files that labeling tools export, as flat records."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from reliamatch.errors import ReliaMatchError
from reliamatch.photos.pictures import SUFFIXES

Records = list[dict[str, Any]]


def read_records(path: Path, text: str) -> Records:
    try:
        return READERS[path.suffix.lower()](text)
    except (json.JSONDecodeError, ElementTree.ParseError, RecursionError) as error:
        raise ReliaMatchError(f"{path} is not valid {path.suffix[1:].upper()}: {error}.") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise ReliaMatchError(
            f"{path} is not a list of images with their labels, nor such an export of Label Studio or CVAT. "
            "Boxes and outlines are not read."
        ) from error


def _json(text: str) -> Records:
    content = json.loads(text)
    if isinstance(content, list):
        return [_record(entry) for entry in content]
    if "items" in content and "categories" in content:
        return _datumaro(content)
    if not any(map(_is_image, content)):
        raise LookupError("no key is an image's name")
    return [{"file": file, "label": label} for file, label in content.items()]


def _json_lines(text: str) -> Records:
    records = []
    for before, line in enumerate(text.split("\n")):
        try:
            records += [_record(json.loads(line))] if line.strip() else []
        except json.JSONDecodeError as error:  # which would always name line 1
            raise json.JSONDecodeError(error.msg, "\n" * before + line, before + error.pos) from None
    return records


def _is_image(name: str) -> bool:
    return name.lower().endswith(tuple(SUFFIXES))


def _record(entry: dict[str, Any]) -> dict[str, Any]:
    """A flat record as it is, or a task of Label Studio. Its model's predictions and skipped tasks are no labels."""
    if not (isinstance(entry.get("data"), dict) and "annotations" in entry):
        return entry
    done = [annotation for annotation in entry["annotations"] if not annotation.get("was_cancelled")]
    choices: dict[str, list[str]] = {}
    for result in (result for annotation in done for result in annotation["result"]):
        choices.setdefault(result.get("from_name", ""), []).extend(result.get("value", {}).get("choices", ()))
    questions = {name: answers for name, answers in choices.items() if answers}
    images = [value for value in entry["data"].values() if isinstance(value, str) and _is_image(value)]
    return {"file": entry["data"].get("image") or images[0]} | {f"label: {name}": questions[name] for name in questions}


def _datumaro(content: dict[str, Any]) -> Records:
    names = [label["name"] for label in content["categories"]["label"]["labels"]]
    return [
        {
            "file": item["id"],
            "label": [names[tag["label_id"]] for tag in item["annotations"] if tag["type"] == "label"],
        }
        for item in content["items"]
    ]


def _cvat(text: str) -> Records:
    images = ElementTree.fromstring(text).findall("image")
    if not any(image.find("tag") is not None for image in images):
        raise LookupError("no image has a tag")
    return [
        {"file": image.attrib["name"], "label": [tag.attrib["label"] for tag in image.findall("tag")]}
        for image in images
    ]


READERS: dict[str, Callable[[str], Records]] = {
    ".json": _json,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".xml": _cvat,
}
