"""One training step: compiled and replayed as a CUDA graph where that is possible, plain PyTorch elsewhere."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException

from reliamatch.engine.classifier import Classifier
from reliamatch.engine.optimizers import Optimizer
from reliamatch.engine.runtime import Runtime
from reliamatch.method import Batch, Method, Network


class Step:
    """Built once and reused by every round, whose fresh weights are copied into the same tensors."""

    def __init__(self, net: Network, method: Method, optimizer: Optimizer, runtime: Runtime) -> None:
        self.net, self.method, self.optimizer, self.runtime = net, method, optimizer, runtime
        self.loss_sum = torch.zeros((), device=runtime.device)
        self.compiled = False
        self.graph: torch.cuda.CUDAGraph | None = None
        self.slots: list[Tensor] = []  # the graph's inputs

    def __call__(self, inputs: list[Tensor]) -> None:
        if self.graph is None:
            self._run(inputs)
            return
        for slot, value in zip(self.slots, inputs, strict=True):
            slot.copy_(value)
        self.graph.replay()

    def _run(self, inputs: list[Tensor]) -> None:
        (factor, muon_factor, ema_weight), x, y, weight, ids, progress, pool_ids, *views = inputs
        loss = self.method.loss(self.net, Batch(x, y, weight, ids, progress, pool_ids, tuple(views)))
        self.optimizer.step(loss, factor, muon_factor)
        with torch.no_grad():
            self.loss_sum += loss
            if self.net.average is not None:
                average: list[Tensor] = list(self.net.average.parameters())
                change = torch._foreach_sub(tuple(self.net.model.parameters()), average)
                torch._foreach_mul_(change, ema_weight)
                torch._foreach_add_(average, change)

    def build(self, inputs: list[Tensor]) -> None:
        """Compile and record the step. This trains on `inputs`, so the caller restores the state afterwards."""
        self.slots = [value.clone() for value in inputs]
        if self.runtime.compile:
            self._compile()
        if self.runtime.graphs:
            self._record()

    def _record(self) -> None:
        stream, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._run(self.slots)  # lets the libraries choose their algorithms and allocate their workspaces
            try:  # a failed recording cannot be undone, so first rehearse with waiting forbidden
                with warnings.catch_warnings(action="ignore"):
                    torch.cuda.set_sync_debug_mode("error")
                self._run(self.slots)
            except RuntimeError:
                warnings.warn("This step waits for the GPU, so it runs without a CUDA graph.", stacklevel=2)
                return
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            self._run(self.slots)

    def _compile(self) -> None:
        # Each network, batch shape and kind of pass is one entry, and past the limit torch would silently go eager.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 128)
        try:
            self.net.forward = compile_forward()
            self._run(self.slots)
            self.compiled = True
        except (TorchDynamoException, RuntimeError) as error:
            self.net.forward = Classifier.forward
            self._run(self.slots)  # an error that is not the compiler's comes back here, and is raised
            reason = str(error).strip().splitlines()[0]
            warnings.warn(f"torch.compile does not work here ({reason}). Training uncompiled.", stacklevel=2)


def compile_forward() -> Callable[[Classifier, Tensor], tuple[Tensor, Tensor]]:
    """Only the network is compiled, forward and backward, so that all methods share one compilation."""
    return torch.compile(Classifier.forward, dynamic=False)
