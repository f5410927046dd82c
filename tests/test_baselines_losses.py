"""Each loss on a linear model with three classes, against its formula written out in NumPy."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from scipy.special import softmax as scipy_softmax

from reliamatch import Batch, Evidence, Network, TrainingData, recipe, select
from reliamatch.baselines import lp_mt, vat
from reliamatch.recipes import method_class

STUDENT = np.array([[2.0, -1.0, 0.0], [0.5, 1.5, -2.0]])
TEACHER = np.array([[1.0, 0.0, -1.0], [0.0, 2.0, -1.0]])
X, Y = np.array([[1.0, 0.2], [0.3, 1.0], [-0.4, 0.5]]), np.eye(3)
U = np.array([[3.0, 0.1], [0.2, 0.3], [-2.0, 1.5], [-0.5, -0.4]])  # the first and third are confident
V = U + np.array([[-2.0, 0.4], [0.5, 0.1], [1.0, -1.0], [0.2, 0.9]])  # a second view
SHARE = 0.3  # of every mixup, whose partners are the rows in reverse
PROGRESS, RAMP = 0.2, 0.4
RISEN = np.exp(-5 * 0.5**2)  # half way up the ramp


class Linear(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(tensor(weight))

    def forward(self, x):
        return x, x @ self.weight


def tensor(array):
    return torch.tensor(array, dtype=torch.float32)


def softmax(logits):
    return scipy_softmax(logits, axis=1)


def p(x):
    return softmax(x @ STUDENT)


def cross_entropy(targets, probabilities):
    return -(targets * np.log(probabilities)).sum(axis=1)


def hard(probabilities):
    return np.eye(3)[probabilities.argmax(axis=1)]


def blend(rows, share=SHARE):
    return share * rows + (1 - share) * rows[::-1]


def noise(shape):
    return np.cos(1.7 * np.arange(np.prod(shape))).reshape(shape)


LABELED = cross_entropy(Y, p(X)).mean()


@pytest.fixture(autouse=True)
def fixed_draws(monkeypatch):
    monkeypatch.setattr(torch.distributions.Beta, "sample", lambda self: torch.full(self.batch_shape, SHARE))
    monkeypatch.setattr(torch, "rand", lambda count, device: -torch.arange(count))
    monkeypatch.setattr(torch, "randn_like", lambda like: tensor(noise(like.shape)))


class Example:
    def __init__(self, name, **options):
        data = TrainingData.from_arrays(np.vstack([X, U]), [0, 1, 2, -1, -1, -1, -1])
        self.net = Network(Linear(STUDENT), Linear(TEACHER))
        self.net.forward = Linear.forward
        self.method = method_class(name)(recipe(name, options=options), data, self.net.model)

    def loss(self, *views):
        ids = torch.arange(7)
        batch = Batch(tensor(X), tensor(Y), torch.ones(3), ids[:3], tensor(PROGRESS), ids[3:], (*map(tensor, views),))
        return self.method.loss(self.net, batch)

    def check(self, views, expected):
        assert self.loss(*views).item() == pytest.approx(expected, rel=1e-4)

    def check_gradient(self, views, formula):
        """`formula` takes the student's weights, and uses STUDENT wherever no gradient should flow."""
        self.check(views, formula(STUDENT))
        (found,) = torch.autograd.grad(self.loss(*views), self.net.model.weight)
        steps = 1e-6 * np.eye(6).reshape(6, 2, 3)
        expected = [(formula(STUDENT + step) - formula(STUDENT - step)) / 2e-6 for step in steps]
        assert found.flatten().tolist() == pytest.approx(expected, abs=1e-4)

    def refresh(self, progress):
        images = self.method.data.images
        self.method.refresh(lambda ids, view: (images[ids], (images[ids] @ tensor(TEACHER)).softmax(1)), progress)


def labeled(weights):
    return cross_entropy(Y, softmax(X @ weights)).mean()


def test_pseudo_label():
    own = -np.log(p(U)[0, 0]) - np.log(p(U)[2, 1])
    Example("pseudo-label", weight=20, ramp=RAMP).check([U], LABELED + 20 * RISEN * own / 4)


def test_fixmatch():
    strong = -np.log(p(V)[0, 0]) - np.log(p(V)[2, 1])
    Example("fixmatch", threshold=0.95, weight=2).check([U, V], LABELED + 2 * strong / 4)


def test_flexmatch_lowers_the_threshold_of_classes_not_yet_learned():
    example = Example("flexmatch", threshold=0.95, weight=1)
    example.check([U, V], LABELED + cross_entropy(hard(p(U)), p(V)).mean())  # every threshold starts at 0
    # Now classes 0 and 1 have one confident image each, and two images have none: b = 1/2, 1/2 and 0.
    edge = 0.95 * 0.5 / 1.5
    probabilities = tensor([[edge + 0.01, 0, 0], [edge - 0.01, 0, 0], [0, edge - 0.01, 0], [0, 0, 0.01]])
    for _ in range(2):  # unconfident predictions change no count
        assert example.method.weights(probabilities, torch.arange(3, 7)).tolist() == [True, False, False, True]


def test_freematch():
    example = Example("freematch", rate=0.9, fairness=0.5)
    threshold, mean, votes = (0.1 / 3 + 0.9 * now for now in (p(U).max(1).mean(), p(U).mean(0), hard(p(U)).mean(0)))
    accepted = p(U).max(1) >= threshold * (mean / mean.max())[p(U).argmax(1)]
    assert 0 < accepted.sum() < 4
    strong, wanted = p(V)[accepted], mean / votes / (mean / votes).sum()
    now = np.divide(strong.mean(0), hard(strong).mean(0), out=np.zeros(3), where=hard(strong).any(0))
    fairness = wanted @ np.log(now / now.sum() + 1e-12)
    example.check([U, V], LABELED + (accepted * cross_entropy(hard(p(U)), p(V))).mean() + 0.5 * fairness)
    assert example.method.logged["pool_share"] == accepted.mean()


def test_softmatch():
    example, mean, variance = Example("softmatch", rate=0.5), 1 / 3, 1
    for weak, shares in (U, p(U).mean(0)), (-U, (p(U).mean(0) + p(-U).mean(0)) / 2):
        confidence = (p(weak) / shares).max(1) / (p(weak) / shares).sum(1)
        mean, variance = (mean + confidence.mean()) / 2, (variance + confidence.var(ddof=1)) / 2
        weights = np.exp(-(np.minimum(confidence - mean, 0) ** 2) / (2 * variance / 4))
        example.check([weak, V], LABELED + (weights * cross_entropy(hard(p(weak)), p(V))).mean())
    assert weights.min() < 0.99


def test_pi_model_trains_both_views():
    Example("pi-model", weight=20, ramp=RAMP).check_gradient(
        [U, V], lambda w: labeled(w) + 20 * RISEN * ((softmax(U @ w) - softmax(V @ w)) ** 2).sum() / 12
    )


def test_temporal_ensembling():
    example = Example("temporal-ensembling", weight=30, ramp=RAMP, decay=0.6)
    example.check([U], LABELED)
    example.check([V], LABELED + 30 * RISEN * ((p(V) - p(U)) ** 2).sum() / 12)
    target = (0.6 * 0.4 * p(U) + 0.4 * p(V)) / (1 - 0.6**2)
    example.check([-U], LABELED + 30 * RISEN * ((p(-U) - target) ** 2).sum() / 12)


@pytest.mark.parametrize("name", ["mean-teacher", "lp-mt"])
def test_mean_teacher_is_also_the_first_stage_of_lp_mt(name):
    example = Example(name, weight=8, ramp=RAMP)
    example.refresh(0.1)
    example.check_gradient(
        [U, V], lambda w: labeled(w) + 8 * RISEN * ((softmax(U @ w) - softmax(V @ TEACHER)) ** 2).sum() / 12
    )


@pytest.mark.parametrize("similarities", [14, 1000])
def test_lp_mt_matches_a_dense_solution(similarities, monkeypatch):
    monkeypatch.setattr(lp_mt, "SIMILARITIES", similarities)
    points = np.vstack([X, U]) / np.linalg.norm(np.vstack([X, U]), axis=1, keepdims=True)
    cosines, affinity = points @ points.T, np.zeros((7, 7))
    for row in range(7):
        for column in np.argsort(-cosines[row])[1:3]:
            affinity[row, column] = max(cosines[row, column], 0) ** 3
    affinity += affinity.T
    graph = affinity / np.sqrt(np.outer(affinity.sum(axis=0), affinity.sum(axis=0)))
    scores = np.linalg.solve(np.eye(7) - 0.5 * graph, np.eye(7, 3))
    scores /= scores.sum(axis=1, keepdims=True)
    certainty = 1 - cross_entropy(scores, scores) / np.log(3)
    targets = np.vstack([Y, hard(scores[3:])])
    weights = np.r_[1, 1, 1, certainty[3:] / certainty.max()] * (targets @ (7 / 3 / targets.sum(axis=0)))
    losses = weights * cross_entropy(targets, p(np.vstack([X, U])))

    example = Example("lp-mt", weight=0, neighbours=2, alpha=0.5)
    example.refresh(0.9)
    example.check([U, V], losses[:3].mean() + losses[3:].mean())


def test_lp_mt_gives_no_weight_to_images_that_no_label_reaches():
    example = Example("lp-mt", neighbours=1)
    features = torch.eye(4)[[0, 1, 2, 0, 1, 3, 3]]
    example.method.refresh(lambda ids, view: (features, None), 0.9)
    assert example.method.labels[3:5].tolist() == [0, 1]
    assert example.method.weights[:5].min() > 0
    assert example.method.weights[5:].tolist() == [0, 0]


@pytest.mark.parametrize(("name", "entropy"), [("vat", 0), ("vat-entmin", 0.1)])
def test_vat(name, entropy):
    x = np.vstack([X, U])

    def scaled(rows, length):
        return length * rows / np.sqrt((rows**2).mean(axis=1, keepdims=True))

    # For a linear model, the divergence's gradient by the input is (moved - clean) W^T.
    change = scaled((p(x + scaled(noise(x.shape), 0.1)) - p(x)) @ STUDENT.T, 0.5)

    def formula(w):
        divergence = (p(x) * np.log(p(x) / softmax((x + change) @ w))).sum(axis=1).mean()
        return labeled(w) + 0.3 * RISEN * divergence + entropy * cross_entropy(softmax(U @ w), softmax(U @ w)).mean()

    Example(name, eps=0.5, xi=0.1, weight=0.3, ramp=RAMP).check_gradient([U], formula)


def test_vat_rescales_tiny_gradients_and_leaves_zero_alone():
    change = vat.rescale(tensor([[3e-30, -4e-30], [0, 0]]), 0.5**0.5)
    assert change.flatten().tolist() == pytest.approx([0.6, -0.8, 0, 0])


def test_ict():
    consistency = ((p(blend(U)) - blend(softmax(U @ TEACHER))) ** 2).sum() / 12
    expected = cross_entropy(blend(Y), p(blend(X))).mean() + 100 * RISEN * consistency
    Example("ict", weight=100, ramp=RAMP).check([U], expected)


def test_mixmatch():
    guess = ((p(U) + p(V)) / 2) ** 2
    guess /= guess.sum(axis=1, keepdims=True)
    x, y = blend(np.vstack([X, U, V]), 1 - SHARE), blend(np.vstack([Y, guess, guess]), 1 - SHARE)

    def formula(w):
        predicted = softmax(x @ w)
        return cross_entropy(y, predicted)[:3].mean() + 75 * 0.5 * ((predicted - y)[3:] ** 2).sum() / 24

    Example("mixmatch", weight=75, ramp=RAMP).check_gradient([U, V], formula)


def test_pl_cb_warms_up_on_labels_and_then_adds_soft_labels_and_penalties():
    example, repeated = Example("pl-cb", start=0.1, each_step=0), [0, 1, 2, 0, 1, 2, 0]
    example.refresh(0.05)
    example.check([U], cross_entropy(blend(Y[repeated]), p(blend(X[repeated]))).mean())
    example.refresh(0.1)
    predicted, y = p(blend(np.vstack([X, U]))), blend(np.vstack([Y, softmax(U @ TEACHER)]))
    prior = (np.log(1 / 3 / predicted.mean(axis=0)) / 3).sum()
    example.check([U], (cross_entropy(y, predicted) + 0.4 * cross_entropy(predicted, predicted)).mean() + 0.8 * prior)


def test_pl_cb_trains_on_the_label_from_the_last_visit_to_an_image():
    example = Example("pl-cb", start=0.1, prior=0, entropy=0)
    example.loss(V)
    example.refresh(0.1)
    for last, view in (V, U), (U, V):
        y = blend(np.vstack([Y, p(last)]))
        example.check([view], cross_entropy(y, p(blend(np.vstack([X, view])))).mean())


def test_pl_cb_labels_the_images_that_its_warm_up_did_not_reach():
    example = Example("pl-cb", start=0.1)
    example.method.targets[3] = tensor(Y[0])
    example.refresh(0.1)
    assert example.method.targets[3:].numpy() == pytest.approx(np.vstack([Y[0], softmax(U @ TEACHER)[1:]]), abs=1e-6)


def test_meta_semi_keeps_the_images_whose_own_gradient_agrees():
    x, y = blend(np.vstack([X, U])), blend(np.vstack([Y, softmax(U @ TEACHER)]))
    wanted = blend(X).T @ (p(blend(X)) - blend(Y))
    keep = np.array([(np.outer(row, error) * wanted).sum() >= 0 for row, error in zip(x, p(x) - y, strict=True)])
    assert 0 < keep.sum() < 7
    Example("meta-semi").check_gradient([U], lambda w: cross_entropy(y, softmax(x @ w))[keep].mean())


def test_ladder():
    def standard(values):
        return (values - values.mean(axis=0)) / values.std(axis=0)

    x, a = np.vstack([X, U]), np.linspace(-1, 1, 10)
    noisy = (x + 0.3 * noise(x.shape)) @ STUDENT
    z = standard(noisy) + 0.3 * noise(noisy.shape)
    predicted = softmax(z * noisy.std(axis=0) + noisy.mean(axis=0))
    u = standard(predicted)
    mu, v = a[0] * expit(a[1] * u + a[2]) + a[3] * u + a[4], a[5] * expit(a[6] * u + a[7]) + a[8] * u + a[9]
    cost = (((z - mu) * v + mu - standard(x @ STUDENT))[3:] ** 2).sum() / 12

    example = Example("ladder", noise=0.3, weight=4)
    example.method.denoiser.data[:] = tensor(a).view(2, 5).T[:, :, None, None]
    example.check([U], cross_entropy(Y, predicted[:3]).mean() + 4 * cost)


def test_ladder_adds_noise_between_standardizing_and_scaling():
    norm, x = torch.nn.BatchNorm2d(1, eps=1e-12), np.arange(4.0).reshape(2, 1, 2, 1)
    torch.nn.init.constant_(norm.weight, 5)
    model = torch.nn.Sequential(norm)
    model.forward = lambda images: (None, norm(images))
    noisy = x + 0.3 * noise(x.shape)
    expected = 5 * ((noisy - noisy.mean()) / noisy.std() + 0.3 * noise(x.shape))
    assert Example("ladder", noise=0.3).method.noisy_pass(model, tensor(x)).detach().numpy() == pytest.approx(
        expected, abs=1e-5
    )


def test_curriculum_labeling_admits_a_fifth_more_each_round_by_confidence_alone():
    settings = recipe("curriculum-labeling", "paper")
    confidence = torch.linspace(0.55, 1, 10)
    probabilities = torch.stack([confidence, 1 - confidence], dim=1)
    evidence = Evidence(torch.arange(10), torch.eye(2)[[1] * 10], probabilities, torch.eye(2), torch.arange(2))
    assert (settings.rounds, settings.restart, settings.permanent) == (6, True, False)
    for number in range(5):
        selection = select(evidence, settings, progress=number / 4)
        assert selection.ids[selection.admitted].tolist() == list(range(8 - 2 * number, 10))
        assert not selection.labels.any()  # though every feature is at the other class's anchor
