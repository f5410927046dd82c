"""Executes the results notebooks through papermill. Nothing else in the package imports Jupyter."""

import json
import logging
import os
import re
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.manager import AsyncKernelManager
from papermill.exceptions import PapermillExecutionError

from reliamatch import errors
from reliamatch.errors import ReliaMatchError, WriteFailed, check_name
from reliamatch.experiments import LOCAL, WHOLE_PAPER
from reliamatch.experiments.status import PLAIN

PACKAGE = Path(__file__).resolve().parents[1]
FOLDER = PACKAGE / "notebooks" if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent / "notebooks"
TARGETS = (*WHOLE_PAPER, "ablation", "compute")


class ThisInterpreter(AsyncKernelManager):
    """A kernel found by name could belong to another environment."""

    def format_kernel_cmd(self, extra_arguments: list[str] | None = None) -> list[str]:
        return [sys.executable, "-m", "ipykernel_launcher", "-f", self.connection_file, "--log-level=CRITICAL"]

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        """Pass Ctrl-C on to the kernel. papermill would shut it down before its runs had saved a checkpoint."""
        await super().start_kernel(**options)
        process = self.provisioner.process  # type: ignore[union-attr]
        signal.signal(signal.SIGINT, lambda number, _: process.send_signal(number))


def source(target: str) -> Path:
    return next(FOLDER.glob(f"[0-9][0-9]_{target}.ipynb"))


def execute_all(names: Sequence[str], parameters: dict[str, str]) -> None:
    """Each notebook gets the parameters that it declares. One that is left incomplete does not stop the others."""
    known = [check_name("target", name, [*TARGETS, "paper"]) for name in names]
    paths = [source(target) for name in known for target in (WHOLE_PAPER if name == "paper" else [name])]
    declared = {path: papermill.inspect_notebook(str(path)) for path in paths}
    for name in parameters:
        check_name("parameter", name, {name: None for names in declared.values() for name in names})
    incomplete = []
    for path in paths:
        if problem := execute(path, {name: value for name, value in parameters.items() if name in declared[path]}):
            incomplete.append(problem)
    if incomplete:
        raise ReliaMatchError(" ".join(dict.fromkeys(incomplete)))


def execute(path: Path, parameters: dict[str, str]) -> str | None:
    """Show progress, save the executed copy beside its results, and print those. Returns why they are incomplete."""
    problem, on_interrupt = None, signal.getsignal(signal.SIGINT)
    logging.getLogger("papermill").setLevel(logging.ERROR)
    if not sys.stdout.isatty():
        os.environ[PLAIN] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        executed = Path(scratch, path.name)
        try:
            papermill.execute_notebook(
                str(path),
                str(executed),
                parameters,
                kernel_name="python3",
                kernel_manager_class=ThisInterpreter,
                progress_bar=False,
                stdout_file=sys.stdout,
                stderr_file=sys.stderr,
            )
        except PapermillExecutionError as error:
            if error.ename == KeyboardInterrupt.__name__:
                raise ReliaMatchError("Interrupted. The same command resumes.") from None
            problem = error.evalue
            if not hasattr(errors, error.ename):  # not one that is meant for users
                print("\n".join(error.traceback), file=sys.stderr)
                problem = f"{error.ename}: {problem}"
        except OSError as error:  # papermill saves its copy after every cell
            raise WriteFailed(f"Could not write {executed}: {error.strerror}. The same command resumes.") from error
        finally:
            signal.signal(signal.SIGINT, on_interrupt)
        notebook = nbformat.read(executed, as_version=4)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    results = [output.data["text/plain"] for output in outputs if output.output_type == "execute_result"]
    figure = next((text.removeprefix("Figure: ") for text in results if text.startswith("Figure: ")), None)
    if figure is None:
        raise ReliaMatchError(problem or f"{path.name} drew no figure.")
    saved = Path(figure).parent / path.name
    _save(notebook, saved, parameters)
    main = next((text for text in results if "\n" in text), "")  # of any further table, only its file is named
    files = [text.splitlines()[-1] for text in results if text != main]
    print(f"Executed notebook: {saved}\n", main, *files, sep="\n", flush=True)
    return problem


def _save(notebook: Any, path: Path, parameters: dict[str, str]) -> None:
    """Without spent progress lines, timings, or the paths of this machine."""
    from reliamatch.engine.storage import write_atomically

    notebook.metadata.pop("papermill", None)
    for number, cell in enumerate(notebook.cells):
        cell.id, cell.metadata = f"cell-{number}", {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            printed = "".join(output.text for output in cell.outputs if output.output_type == "stream")
            printed = re.sub(r"[^\n]*\r", "", printed)
            stream = [nbformat.v4.new_output("stream", text=printed)] if printed.strip() else []
            cell.outputs = stream + [output for output in cell.outputs if output.output_type != "stream"]
    text = nbformat.writes(notebook) + "\n"
    places = {parameters.get("DATA", ""): "data", parameters.get("OUT", ""): LOCAL.as_posix()}
    places |= {sys.prefix: "<python>", str(PACKAGE.parent): ".", str(Path.cwd()): ".", str(Path.home()): "~"}
    for place in sorted(places, key=len, reverse=True):
        if Path(place).is_absolute() and len(Path(place).parts) > 1:
            # Not inside a longer word, such as an image's base64.
            spelt = re.escape(json.dumps(place, ensure_ascii=False)[1:-1])
            text = re.sub(rf"(?<![A-Za-ln-z0-9+/]){spelt}(?![A-Za-z0-9+])", places[place], text)
    write_atomically(path, text)
