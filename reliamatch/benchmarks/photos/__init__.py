"""Accuracy and speed of `reliamatch fit`. `python -m reliamatch.benchmarks.photos --help` lists the parts."""
