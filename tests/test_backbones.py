import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

import reliamatch
from reliamatch import Classifier, ReliaMatchError, backbones
from reliamatch.convolution import PairedConvolution
from reliamatch.winograd import convolve

OWN = timm.list_models(module=backbones.__name__.split(".")[-1], exclude_filters="feature_head")  # those for images


@pytest.mark.parametrize("name", OWN)
def test_each_network_keeps_timms_contract(name):
    model, x = timm.create_model(name, num_classes=7).eval(), torch.randn(2, 3, 32, 32)
    features = model.forward_head(model.forward_features(x), pre_logits=True)
    assert features.shape == (2, model.head_hidden_size)
    assert model.get_classifier()(features).equal(model(x))
    model.reset_classifier(3)
    assert model(x).shape == (2, 3)


@pytest.mark.parametrize(("name", "millions"), [("wrn28_2", 1.47), ("cnn13", 3.12)])
def test_the_papers_networks_have_their_known_size(name, millions):
    assert name in OWN
    assert sum(p.numel() for p in timm.create_model(name).parameters()) / 1e6 == pytest.approx(millions, abs=0.01)


@pytest.mark.parametrize("name", ["cnn13", "laptop_cnn", "whitened_cnn", "resnet10t", "test_vit"])
def test_any_timm_model_trains_saves_and_reloads(name, cpu, tmp_path):
    images = torch.randint(0, 256, (12, 32, 32, 3), dtype=torch.uint8)
    labels, brief = [0, 1, 0, 1] + [-1] * 8, {"images": 16, "batch_size": 4, "rounds": 2}
    model, _ = reliamatch.fit(images, labels, method="reliamatch-plus", backbone=name, flip=True, device="cpu", **brief)
    model.save(tmp_path / "model")
    reloaded = reliamatch.load_model(tmp_path / "model", cpu)
    assert reloaded.probabilities(images).equal(model.probabilities(images))


def test_the_first_layer_of_the_whitened_network_sees_patches_of_equal_variance_in_every_direction():
    smooth = torch.randn(64, 3, 16, 16).cumsum(2).cumsum(3)
    images, model = (128 + 4 * smooth).clamp(0, 255).byte(), Classifier("whitened_cnn", (3, 16, 16), "ab")
    model.scale_like(images, pretrained=False)
    first = model.backbone.layers[0][0]
    first.weight.data = torch.eye(32, 27)[..., None, None]
    responses = first(model.prepare(images))[:, :27, 1:-1, 1:-1].transpose(0, 1).flatten(1)
    torch.testing.assert_close(responses @ responses.T / responses.shape[1], torch.eye(27), rtol=0, atol=0.15)


@given(st.sampled_from([1, 3]), st.integers(0, 99))
def test_whitened_patches_have_equal_variance_in_every_direction_and_come_with_their_negatives(channels, seed):
    smooth = torch.randn(64, channels, 16, 16, generator=torch.Generator().manual_seed(seed)).cumsum(2).cumsum(3)
    images, model = (128 + 4 * smooth).clamp(0, 255).byte(), Classifier("laptop_cnn", (channels, 16, 16), "ab")
    model.scale_like(images, pretrained=False)
    responses, negatives = model.backbone.layers[0](model.prepare(images)).chunk(2, dim=1)
    assert negatives.equal(-responses)
    responses = responses.transpose(0, 1).flatten(1)
    torch.testing.assert_close(responses @ responses.T / responses.shape[1], torch.eye(4 * channels), rtol=0, atol=0.2)


@pytest.mark.parametrize("flip", [False, True])
def test_predictions_are_mirrored_only_where_a_mirror_image_keeps_its_class(flip):
    images = torch.randint(0, 256, (8, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    model, _ = reliamatch.fit(images, [0, 1] * 4, method="supervised", images=16, batch_size=4, flip=flip)
    assert model.probabilities(images).equal(model.probabilities(images.flip(-1))) == flip


def test_a_network_brings_its_own_settings_unless_they_are_set():
    assert reliamatch.recipe(budget="cpu").optimizer == "muon"
    assert reliamatch.recipe(budget="short", backbone="sprint_cnn").optimizer == "muon"
    assert reliamatch.recipe(budget="cpu", backbone="resnet18").optimizer == "sgd"
    assert reliamatch.recipe(budget="cpu", optimizer="sgd").optimizer == "sgd"


def test_a_misspelt_or_unsuitable_backbone_is_named(digits):
    with pytest.raises(ReliaMatchError, match="Did you mean 'wrn28_2'"):
        Classifier("wrn28-2", (3, 32, 32), "ab")
    with pytest.raises(ReliaMatchError, match=r"cnn13 cannot take inputs of shape \(1, 8, 8\)"):
        reliamatch.Loop(digits.data, reliamatch.recipe(backbone="cnn13"))


@given(*[st.integers(1, 5)] * 4)
def test_convolving_pixel_pairs_gives_the_same_values_and_gradients(inputs, filters, height, pairs):
    x = torch.randn(2, inputs, height, 2 * pairs, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(filters, inputs, 3, 3, dtype=torch.float64, requires_grad=True)
    outputs = PairedConvolution.apply(x, weight), torch.conv2d(x, weight, padding=1)
    upstream = torch.randn_like(outputs[1])
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, (x, weight), upstream)) for y in outputs))


@given(*[st.integers(1, 5)] * 2, *[st.integers(1, 13)] * 2)
def test_winograds_convolution_gives_the_same_values_and_gradients(inputs, filters, height, width):
    x = torch.randn(2, inputs, height, width, requires_grad=True)
    weight = torch.randn(filters, inputs, 3, 3, requires_grad=True)
    upstream = torch.randn(2, filters, height, width, requires_grad=True)

    def derivatives(y):
        first = torch.autograd.grad(y, (x, weight), upstream, create_graph=True)
        return y, *first, *torch.autograd.grad(first[1].square().mean(), (x, upstream))  # as Meta-Semi needs them

    ours, plain = derivatives(convolve(x, weight)), derivatives(torch.conv2d(x, weight, padding=1))
    for found, expected in zip(ours, plain, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * (1 + expected.abs().max().item()))
