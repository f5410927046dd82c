"""Semi-supervised classification of feature vectors from any source. `reliamatch fit` uses it. It needs no torch."""

from reliamatch.fewlabels.classifier import FewLabelClassifier

__all__ = ["FewLabelClassifier"]
