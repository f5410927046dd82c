"""What a results notebook holds in its hand: one target, the user's parameters, and the queue that trains it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from reliamatch.engine.storage import write_atomically
from reliamatch.experiments import targets
from reliamatch.experiments.formats import Picture, Table, as_csv
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.queue import Queue
from reliamatch.experiments.results import Results, shipped
from reliamatch.experiments.sheet import Sheet
from reliamatch.experiments.tables import every_run

Output = TypeVar("Output", Table, Picture)
LISTED_RUNS = 12


class Study:
    def __init__(self, target: str, asked: Parameters) -> None:
        self.target, self.asked = targets.target(target), asked
        self.queue = Queue(targets.runs([target], asked), asked)
        self.folder = asked.out / asked.chosen_budget

    @classmethod
    def of_notebook(cls, target: str, namespace: Mapping[str, Any]) -> "Study":
        """`namespace` is the notebook's `globals()`. A misspelt name or value stops here."""
        return cls(target, Parameters.of_notebook(namespace))

    def plan(self) -> None:
        print(self.queue.plan(LISTED_RUNS))

    def train(self) -> None:
        """Train what is missing, and list every run of the results folder in its results.csv."""
        self.queue.train()
        write_atomically(self.asked.out / "results.csv", as_csv(every_run(Results.read(self.asked.out))))

    @property
    def sheet(self) -> Sheet:
        remark = ""
        if self.asked.shipped:
            own = Results.read(self.asked.out)
            reused = sum(1 for settings in self.queue.runs if shipped().find(settings) and not own.find(settings))
            remark = f"Shipped records were reused on request, for {reused} of the {len(self.queue.runs)} runs."
        return Sheet.of(self.target, self.asked, self.queue.results(), remark)

    def draw(self, drawing: Callable[[Sheet], Output]) -> Output:
        """Draw a table or a figure from the finished runs, and save it in the budget's folder."""
        output = drawing(self.sheet)
        for name, content in output.files().items():
            write_atomically(self.folder / name, content)
        output.saved_in = self.folder.relative_to(Path.cwd()) if self.folder.is_relative_to(Path.cwd()) else self.folder
        return output

    def check(self) -> None:
        self.queue.check()
