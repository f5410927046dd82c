"""Tuning with Optuna. A trial is scored on validation data, and its run never evaluates the test set."""

import json
import re
import time
from functools import partial
from typing import Any

import pandas as pd

from reliamatch.engine.storage import format_stamp, locked, write_atomically
from reliamatch.engine.supervisor import Progress
from reliamatch.errors import Diverged, ReliaMatchError, TimeLimit
from reliamatch.experiments.parameters import WINNER_FORMAT, Parameters, checked_value
from reliamatch.experiments.results import key, spell
from reliamatch.experiments.run import run
from reliamatch.experiments.worker import runtime_for
from reliamatch.identity.syntax import digest

try:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
    from optuna.samplers import TPESampler
    from optuna.storages.journal import JournalFileBackend, JournalStorage
    from optuna.trial import TrialState
except ImportError:
    raise ReliaMatchError("Tuning needs Optuna: pip install optuna") from None

RANDOM_TRIALS = 4  # before Optuna's model of the results takes over, and before any trial is pruned
COUNTED = TrialState.COMPLETE, TrialState.PRUNED


def space(asked: Parameters, method: str, dataset: str) -> dict[str, BaseDistribution]:
    """What SPACE says about this method. By default, its learning rates and weight decay move by a factor of 4."""
    if not asked.space:
        usual = asked.recipe(method, dataset)
        rate = "relative_rate" if usual.relative_rate else "learning_rate"
        names = [rate, "weight_decay", *(["muon_rate"] if usual.optimizer == "muon" else [])]
        return {name: FloatDistribution(at / 4, at * 4, log=True) for name in names if (at := getattr(usual, name))}
    return {name: _distribution(name, text) for name, text in asked.about(method, asked.space).items()}


def _distribution(name: str, text: str) -> BaseDistribution:
    """`a|b|c` are choices. `low..high` is a range, on a log scale if it spans a factor of 10 or more."""

    checked = partial(checked_value, name)
    if ".." not in text:
        return CategoricalDistribution([checked(choice) for choice in text.split("|")])
    low, high = map(checked, re.split(r"\.\.", text, maxsplit=1))
    if type(low) not in (int, float) or low >= high:
        raise ReliaMatchError(f"{name}={text} should be a range of numbers, from the lower to the higher.")
    return (IntDistribution if isinstance(low, int) else FloatDistribution)(low, high, log=0 < 10 * low <= high)


def tune(asked: Parameters, method: str, dataset: str, deadline: float) -> pd.DataFrame:
    """Bring a method up to `asked.trials` trials, save the winner for TUNED, and return them all.

    The first trial is the method as it is. A trial that is interrupted resumes from its checkpoint.
    """
    ranges, path = space(asked, method, dataset), asked.winner_path(method, dataset)
    name = digest([key(asked.with_code(asked.recipe(method, dataset))), repr(sorted(ranges.items()))])
    verbosity = optuna.logging.get_verbosity()
    with locked(path.with_suffix(".lock")):
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            storage = JournalStorage(JournalFileBackend(str(path.with_name(f"{method}-{name}.journal"))))
            pruner = optuna.pruners.MedianPruner(RANDOM_TRIALS, n_warmup_steps=5)
            study = optuna.create_study(storage=storage, study_name=name, pruner=pruner, load_if_exists=True)
            while (done := len(study.get_trials(states=COUNTED))) < asked.trials and time.time() < deadline:
                # Seeded by the count, so that after an interruption the same trial is drawn again. Optuna still lists
                # the interrupted one as running, and a constant liar would steer away from it.
                study.sampler = TPESampler(n_startup_trials=RANDOM_TRIALS, seed=done, constant_liar=False)
                _trial(study, study.ask(ranges if done else {}), asked, method, dataset, deadline)
        finally:
            optuna.logging.set_verbosity(verbosity)
        trials = study.get_trials(states=COUNTED)[: asked.trials]
    lines = [
        {"method": method, "dataset": dataset, "trial": number, "changes": spell(trial.params) or "none"}
        | {"validation_error": trial.value, "ended": trial.user_attrs["ended"]}
        for number, trial in enumerate(trials, 1)
    ]
    finished = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    if len(trials) == asked.trials and finished:
        best = min(finished, key=lambda trial: trial.value or 0)
        lines[trials.index(best)]["ended"] = "the winner"
        winner = {"format": format_stamp(*WINNER_FORMAT), "trials": len(trials), "changes": best.params}
        write_atomically(path, json.dumps(winner))
    return pd.DataFrame(lines, columns=["method", "dataset", "trial", "changes", "validation_error", "ended"])


def _trial(study: Any, trial: Any, asked: Parameters, method: str, dataset: str, deadline: float) -> None:
    def watch(progress: Progress) -> None:
        step = round(10 * progress.images / progress.total_images)  # alike in trials of different batch sizes
        if progress.scalars and step < 10 and step not in study.trials[-1].intermediate_values:
            trial.report(progress.validation_error, step)
            if trial.should_prune():
                raise optuna.TrialPruned

    end = partial(_end, study, trial)
    try:
        settings, runtime = asked.recipe(method, dataset, **trial.params), runtime_for(asked.device_names[0], asked)
        limits: dict[str, Any] = {"time_limit": deadline - time.time(), "on_progress": watch, "test": False}
        record = run(settings, asked.out / "trials", data=asked.data, runtime=runtime, **limits)
        end("finished", record.validation_error)
    except (optuna.TrialPruned, Diverged) as reason:
        end("diverged" if isinstance(reason, Diverged) else "pruned", None)
    except TimeLimit:
        return
    ended, value = trial.user_attrs["ended"], study.trials[-1].value
    score = "" if value is None else f", {value:.2f}% validation error"
    print(f"{method} on {dataset} ({spell(trial.params) or 'as it is'}): {ended}{score}", flush=True)


def _end(study: Any, trial: Any, how: str, error: float | None) -> None:
    trial.set_user_attr("ended", how)
    study.tell(trial, error, TrialState.PRUNED if error is None else TrialState.COMPLETE)
