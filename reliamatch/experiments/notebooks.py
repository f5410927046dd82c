"""Executes the notebooks through papermill. Only this file and `publish` import Jupyter."""

import asyncio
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
from reliamatch.engine.storage import write_atomically
from reliamatch.errors import ReliaMatchError, WriteFailed, check_name
from reliamatch.experiments import CHECKOUT, LOCAL, WHOLE_PAPER, cells
from reliamatch.experiments.status import PLAIN

KERNEL = {"kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"}}


class ThisInterpreter(AsyncKernelManager):
    """A kernel found by name could belong to another environment."""

    variables: dict[str, str] = {}  # noqa: RUF012

    def format_kernel_cmd(self, extra_arguments: list[str] | None = None) -> list[str]:
        return [sys.executable, "-m", "ipykernel_launcher", "-f", self.connection_file, "--log-level=CRITICAL"]

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        """Pass Ctrl-C on to the kernel. papermill would shut it down before its runs had saved a checkpoint."""
        await super().start_kernel(**options | {"env": os.environ | self.variables})
        loop = asyncio.get_running_loop()

        async def interrupt() -> None:  # the manager knows how, on Windows too
            await self.interrupt_kernel()

        signal.signal(signal.SIGINT, lambda *_: asyncio.run_coroutine_threadsafe(interrupt(), loop))


def execute_all(names: Sequence[str], parameters: dict[str, str]) -> None:
    """Each notebook gets the parameters that it declares. One that is left incomplete does not stop the others."""
    runnable = [name for name, path in cells.experiments().items() if cells.declared(path)]
    known = [check_name("target", name, [*runnable, "paper"]) for name in names]
    paths = [cells.source(target) for name in known for target in (WHOLE_PAPER if name == "paper" else [name])]
    declared = {path: cells.declared(path) for path in paths}
    for name in parameters:
        check_name("parameter", name, {name: None for names in declared.values() for name in names})
    problems = [
        execute(path, {name: parameters[name] for name in parameters if name in declared[path]}) for path in paths
    ]
    if any(problems):
        raise ReliaMatchError(" ".join(dict.fromkeys(filter(None, problems))))


def execute(path: Path, parameters: dict[str, str]) -> str | None:
    """Train and draw, save the executed copy beside its results, and print those. Returns why they are incomplete."""
    notebook = nbformat.read(path, as_version=4)
    own = [cell for cell in notebook.cells if "shipped" not in cell.metadata.get("tags", ())]
    notebook.cells, problem = run_cells(own, parameters, {} if sys.stdout.isatty() else {PLAIN: "1"})
    if not (results := saved_outputs(notebook.cells)):
        raise ReliaMatchError(problem or f"{path.name} saved no result.")
    table, (first, *_) = results[0]
    copy = first.with_name(f"{path.name[:3]}{first.stem}.ipynb")
    save(notebook, copy, parameters)
    names = [
        os.path.relpath(file) if file.is_relative_to(Path.cwd()) else file
        for file in (copy, *(f[0] for _, f in results))
    ]
    print(f"\n{table}\n", *(f"Saved {name}" for name in names), sep="\n", flush=True)
    return problem


def run_cells(
    sources: list[Any], parameters: dict[str, str], variables: dict[str, str]
) -> tuple[list[Any], str | None]:
    """The executed cells, and what stopped them if anything did. The kernel gets these environment `variables`."""
    problem, on_interrupt = None, signal.getsignal(signal.SIGINT)
    logging.getLogger("papermill").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "notebook.ipynb")
        numbered = [nbformat.from_dict(cell | {"id": f"cell-{number}"}) for number, cell in enumerate(sources)]
        try:
            nbformat.write(nbformat.v4.new_notebook(cells=numbered, metadata=KERNEL), path)
            papermill.execute_notebook(
                str(path),
                str(path),
                parameters,
                kernel_manager_class=type("Manager", (ThisInterpreter,), {"variables": variables}),
                progress_bar=False,
                request_save_on_cell_execute=False,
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
        except OSError as error:
            raise WriteFailed(f"Could not write {path}: {error.strerror}. The same command resumes.") from error
        finally:
            signal.signal(signal.SIGINT, on_interrupt)
        return nbformat.read(path, as_version=4).cells, problem


def saved_outputs(executed: list[Any]) -> list[tuple[str, list[Path]]]:
    """The text and the files of each result that `output.show` saved."""
    outputs = [
        output for cell in executed for output in cell.get("outputs", ()) if "saved" in output.get("metadata", ())
    ]
    return [(output.data["text/plain"], list(map(Path, output.metadata.saved))) for output in outputs]


def save(notebook: Any, path: Path, parameters: dict[str, str] | None = None, last: int | None = None) -> None:
    """Without spent progress lines, timings or the paths of this machine, and with no output after cell `last`."""
    notebook.metadata, executed = nbformat.from_dict(KERNEL | {"language_info": {"name": "python"}}), 0
    for number, cell in enumerate(notebook.cells):
        cell.id, cell.metadata = f"cell-{number}", {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            ran = last is None or number < last
            cell.execution_count, executed = executed + 1 if ran else None, executed + 1
            printed = "".join(output.text for output in cell.outputs if output.output_type == "stream")
            printed = re.sub(r"[^\n]*\r", "", printed)
            stream = [nbformat.v4.new_output("stream", text=printed)] if printed.strip() else []
            cell.outputs = stream + [output for output in cell.outputs if output.output_type != "stream"] if ran else []
            for output in cell.outputs:
                output.get("metadata", {}).pop("saved", None)
                output.update({"execution_count": executed} if "execution_count" in output else {})
    text = nbformat.writes(notebook) + "\n"
    places = {(parameters or {}).get(name, ""): usual for name, usual in (("DATA", "data"), ("OUT", LOCAL.as_posix()))}
    places |= {sys.prefix: "<python>", str(CHECKOUT): ".", str(Path.cwd()): ".", str(Path.home()): "~"}
    for place in sorted(places, key=len, reverse=True):
        if Path(place).is_absolute() and len(Path(place).parts) > 1:
            # Not inside a longer word, such as an image's base64.
            spelt = re.escape(json.dumps(place, ensure_ascii=False)[1:-1])
            text = re.sub(rf"(?<![A-Za-ln-z0-9+/]){spelt}(?![A-Za-z0-9+])", places[place], text)
    write_atomically(path, text)
