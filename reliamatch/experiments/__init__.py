"""Runs, their records, and the tables and figures drawn from them."""

from pathlib import Path

LOCAL = Path("paper_results/local")  # a user's own runs. git ignores it
# The paper's tables and figures, in order of priority.
WHOLE_PAPER = ("table1", "table3", "table2", "curves", "cifar100", "figure5")
