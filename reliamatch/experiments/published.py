"""Every number that we quote and did not measure. Test errors are in percent."""

from typing import NamedTuple


class Quoted(NamedTuple):
    error: float
    deviation: float | None = None


# Jiang et al. (2023), Tables 1 and 2 and section 4.3, in the paper's order: backbone, method, data set.
PAPER: dict[str, dict[str, dict[str, Quoted]]] = {
    "wrn28_2": {
        "pseudo-label": {"cifar10": Quoted(17.78, 0.57), "svhn": Quoted(7.62, 0.29)},
        "curriculum-labeling": {"cifar10": Quoted(8.92, 0.03), "svhn": Quoted(5.65, 0.11)},
        "pl-cb": {"cifar10": Quoted(6.28, 0.30)},
        "pi-model": {"cifar10": Quoted(16.37, 0.63), "svhn": Quoted(7.19, 0.27)},
        "mean-teacher": {"cifar10": Quoted(10.36, 0.28), "svhn": Quoted(5.65, 0.47)},
        "vat": {"cifar10": Quoted(13.86, 0.27), "svhn": Quoted(5.63, 0.20)},
        "vat-entmin": {"cifar10": Quoted(13.13, 0.39), "svhn": Quoted(5.35, 0.19)},
        "ict": {"cifar10": Quoted(7.66, 0.17), "svhn": Quoted(3.53, 0.07)},
        "mixmatch": {"cifar10": Quoted(6.24, 0.06), "svhn": Quoted(3.27, 0.31)},
        "flexmatch": {"cifar10": Quoted(4.19, 0.01), "svhn": Quoted(6.72, 0.30)},
        "meta-semi": {"cifar10": Quoted(6.10, 0.10)},
        "reliamatch": {"cifar10": Quoted(5.86, 0.12), "svhn": Quoted(4.04, 0.08), "cifar100": Quoted(38.67)},
    },
    "cnn13": {
        "lp-mt": {"cifar10": Quoted(10.16, 0.28)},
        "curriculum-labeling": {"cifar10": Quoted(9.81, 0.22), "svhn": Quoted(4.75, 0.28)},
        "ladder": {"cifar10": Quoted(12.16, 0.31)},
        "temporal-ensembling": {"cifar10": Quoted(12.16, 0.24), "svhn": Quoted(4.42, 0.16)},
        "reliamatch": {"cifar10": Quoted(7.42, 0.05), "svhn": Quoted(7.13, 0.28), "cifar100": Quoted(37.28)},
    },
}

# The paper's Table 3 (WRN-28-2 on CIFAR-10): the row's name, the modules switched off, and its error.
TABLE_3 = [
    ("Without feature filtering", {"feature_filter": False}, Quoted(6.74)),
    ("Without pseudo-label filtering", {"pseudo_label_filter": False}, Quoted(9.12)),
    ("Without either", {"feature_filter": False, "pseudo_label_filter": False}, Quoted(16.9)),
]


def in_paper(backbone: str, row: str, dataset: str) -> Quoted | None:
    """`row` is a method's id, or the name of a row of Table 3."""
    rows = PAPER[backbone] | {name: {"cifar10": quoted} for name, _, quoted in TABLE_3}
    return rows.get(row, {}).get(dataset)


class Point(NamedTuple):
    """A published WRN-28-2 result at the paper's label count, and the training images that it took."""

    label: str
    images: int
    errors: dict[str, float]


# The paper states no budget, only that it trains as Curriculum Labeling does, whose recipe comes to 110 M images.
# USB is microsoft/Semi-supervised-learning, results/classic_cv.csv. It reports the checkpoint that is best on the
# test set, and its SVHN includes the extra split.
POINTS = [
    Point(
        "ReliaMatch (paper)", 110_000_000, {name: cell.error for name, cell in PAPER["wrn28_2"]["reliamatch"].items()}
    ),
    Point("FixMatch (USB)", 1_007_000_000, {"cifar10": 4.29, "svhn": 2.00, "cifar100": 28.28}),
]
POINTS_NOTE = "The paper states no budget: its point stands at that of the recipe that it cites."
