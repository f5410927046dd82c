import typer

from reliamatch.benchmarks.photos import accuracy, speed

if __name__ == "__main__":
    app = typer.Typer(add_completion=False, help="Accuracy and speed of `reliamatch fit`.")
    for command in accuracy.tune_rivals, accuracy.accuracy, accuracy.many_labels, speed.embedding, speed.scale:
        app.command()(command)  # type: ignore[type-var]
    app()
