"""Settings in, a DataFrame of records out. The notebooks say what each experiment is.

One run: run, records, results, provenance; tuning and saved_round for trying things
What to run: parameters; cells and targets read a notebook's list of runs without Jupyter
Many runs: queue, worker, slurm, merge; cost and status tell how long
What came of them: frames, claims; table and output write it down; walkthrough illustrates the first notebook
Executing notebooks: notebooks, publish
"""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
SHIPPED = CHECKOUT / "paper_results"
LOCAL = Path("paper_results/local")  # a user's own runs. git ignores it
REDRAW = "RELIAMATCH_REDRAW"  # the variable in which `make tables` tells the notebooks which shipped folder to redraw
# The paper's tables and figures, in order of priority.
WHOLE_PAPER = ("table1", "table3", "table2", "curves", "cifar100", "figure5")
