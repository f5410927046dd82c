import typer

from reliamatch.benchmarks.photos import accuracy, finetuning, search, speed

if __name__ == "__main__":
    app = typer.Typer(add_completion=False, help="Accuracy and speed of `reliamatch fit`.")
    of_accuracy = accuracy.tune, accuracy.accuracy, accuracy.hard_cases, accuracy.wrong_labels, finetuning.finetuning
    for command in search.search, *of_accuracy, speed.embedding, speed.scale:
        app.command()(command)  # type: ignore[type-var]
    app()
