import typer

from reliamatch.benchmarks.photos import accuracy, speed

if __name__ == "__main__":
    app = typer.Typer(add_completion=False, help="Accuracy and speed of `reliamatch fit`.")
    of_accuracy = accuracy.tune_rivals, accuracy.accuracy, accuracy.many_labels, accuracy.small_pools
    for command in *of_accuracy, speed.embedding, speed.scale:
        app.command()(command)  # type: ignore[type-var]
    app()
