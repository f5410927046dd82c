"""Runs, their records, and the tables and figures drawn from them.

One run: run, records, provenance; tuning and saved_round for trying things
What to run: parameters, targets
Many runs: queue, worker, slurm, merge; cost and status tell how long
Drawing: results finds records, sheet joins them to a table's rows; tables, figures, formats, style
The report: published, claims, remaining, report; publish writes it
Notebooks: study is what one holds, walkthrough illustrates the first, notebooks executes them
"""

from pathlib import Path

LOCAL = Path("paper_results/local")  # a user's own runs. git ignores it
# The paper's tables and figures, in order of priority.
WHOLE_PAPER = ("table1", "table3", "table2", "curves", "cifar100", "figure5")
