"""Machines whose GPU cannot be used. A stand-in plays the GPU's driver."""

import warnings

import pytest
import torch

from reliamatch import Loop, ReliaMatchError, Runtime, recipe
from reliamatch.engine.runtime import usable_devices
from reliamatch.errors import notify
from reliamatch.experiments.parameters import Parameters

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has a GPU of its own")


@pytest.fixture
def gpus(monkeypatch):
    def install(capabilities, starts=True, built=("sm_75", "sm_80", "sm_90a", "sm_100", "compute_120")):
        def is_available():
            if not starts:
                warnings.warn("The NVIDIA driver on your system is too old.\nUpdate it.", stacklevel=1)
            return starts

        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built))

    notify.cache_clear()
    return install


@pytest.mark.parametrize(
    ("machine", "reason"),
    [({"capabilities": [(8, 0)], "starts": False}, "driver on your system"), ({"capabilities": [(6, 1)]}, "6.1")],
)
def test_a_gpu_that_cannot_work_gets_one_line_and_the_cpu(gpus, capsys, machine, reason):
    gpus(**machine)
    assert (Parameters().device_names, Parameters().chosen_budget, Runtime.detect().name) == (("cpu",), "cpu", "cpu")
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line
    with pytest.raises(ReliaMatchError, match="'cuda:0' cannot be used"):
        Runtime.detect("cuda:0")


def test_only_gpus_with_kernels_are_used_and_they_get_the_papers_budget(gpus):
    gpus([(7, 0), (8, 9), (9, 0), (11, 0), (13, 0)])
    assert usable_devices() == ("cuda:1", "cuda:2", "cuda:4")
    assert (Parameters().chosen_budget, Parameters().budget_notice) == ("paper", "")
    gpus([(9, 4)], built=["gfx942"])
    assert usable_devices() == ("cuda:0",)


def test_a_gpu_that_fails_its_first_kernel_is_left_for_the_cpu(gpus, capsys):
    gpus([(8, 0)])
    assert Runtime.detect().name == "cpu" and "The GPU is not used" in capsys.readouterr().err


def test_only_training_tunes_the_process(digits, cpu, monkeypatch):
    tuned = []
    monkeypatch.setattr(Runtime, "tune_process", lambda self: tuned.append(self))
    loop = Loop(digits.data, recipe("supervised", images=64), runtime=cpu)
    assert not tuned
    loop.finish()
    assert tuned == [cpu]
