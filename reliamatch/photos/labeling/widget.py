"""The view in a notebook."""

from importlib import resources
from pathlib import Path
from typing import Any

import anywidget

from reliamatch.photos.labeling.session import Session


class LabelingView(anywidget.AnyWidget):
    """Display it to label. Pictures travel as messages and not as state, so a saved notebook holds none of them."""

    _esm = (resources.files(__package__) / "view.js").read_text(encoding="utf-8")
    _css = (resources.files(__package__) / "view.css").read_text(encoding="utf-8")

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.on_msg(self._answer)

    @property
    def path(self) -> Path:
        """The CSV file of labels, for `fit`."""
        return self.session.collection.file.path

    def _answer(self, _: object, message: dict[str, Any], buffers: object) -> None:
        reply = {"error": "The kernel failed. Its log says why."}
        try:
            reply = self.session.answer(message.get("request"))
        finally:
            self.send({"ticket": message.get("ticket"), "reply": reply})

    def __repr__(self) -> str:
        return "The labeling view appears here when the notebook is running."
