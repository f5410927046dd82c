"""One view for labeling images, in a notebook or as a page by itself. It asks for the labels that teach the most.

`collection` opens the folder, `guide` chooses images, `store` saves labels, and `session` joins the three. `view.js`
draws the view, and talks to the session through `widget` or `server`.
"""

from __future__ import annotations  # or `inspect.signature(label)` looks for LabelingView, and fails

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reliamatch.photos.labeling.widget import LabelingView


def label(photos: str | Path, labels: Any = None, *, seed: int = 0, **options: Any) -> LabelingView:
    """The labeling view for a notebook. Each label is saved at once to its `path`, which `fit` takes as `labels`.

    That is `out`, by default PHOTOS-labels.csv beside the folder. `labels` and the other options are those of `fit`:
    `backbone`, `image_size`, `device`, `file_column`, `label_column`, `unlabeled`, `folder_labels`, `exclude`, `cache`.
    """
    from reliamatch.photos.labeling.collection import open_collection
    from reliamatch.photos.labeling.session import Session
    from reliamatch.photos.labeling.widget import LabelingView

    return LabelingView(Session(open_collection(photos, labels, **options), seed))
