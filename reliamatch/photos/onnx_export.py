"""A result of `fit` as one ONNX file, which takes pictures of any size and names their classes."""

import importlib.util
import json
import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import reliamatch
from reliamatch.engine.classifier import Classifier
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.storage import format_stamp, write_atomically
from reliamatch.errors import ReliaMatchError
from reliamatch.photos import results
from reliamatch.photos.inventory import printable
from reliamatch.photos.network import open_pretrained
from reliamatch.photos.pictures import as_batch

if TYPE_CHECKING:
    from onnx import ModelProto

FORMAT = "reliamatch-onnx", 1
OPSET = 18  # the first whose Resize can smooth as it shrinks
MAX_BYTES = 2**31 - 2**24  # what one protocol buffer holds, less room for the graph
TOLERANCE = 0.01  # of a probability, between onnxruntime and torch


def export(result: str | Path, out: str | Path | None = None) -> Path:
    """Write the model in `result` to `out`, by default RESULT.onnx beside the folder, and return that path.

    The file is run in onnxruntime and compared with the original before it is written.
    """
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise ReliaMatchError(f"Exporting needs more packages: pip install {' '.join(missing)}")
    folder = Path(result).expanduser()
    stamp = results.open_result(folder)
    target = Path(f"{folder.resolve()}.onnx" if out is None else out).expanduser()
    _check_target(target)
    network = open_pretrained(str((folder / results.MODEL).resolve()), None, Runtime.detect("cpu"), stamp["classes"])
    network.half_precision = False
    if sum(tensor.nbytes for tensor in network.state_dict().values()) > MAX_BYTES:
        raise ReliaMatchError(f"{network.name} is larger than the 2 GB that one ONNX file can hold.")

    model, classes = _trace(network), [printable(name) for name in stamp["classes"]]
    _resize_input(model, network.shape[-1])
    _name_classes(model, classes)
    model.producer_name, model.producer_version = "reliamatch", reliamatch.__version__
    facts = {
        "format": format_stamp(*FORMAT),
        "classes": json.dumps(classes),
        "backbone": network.name,
        "image_size": str(network.shape[-1]),
        "deep_scales": json.dumps(stamp["reading"].scales),
    }
    for key, value in facts.items():
        model.metadata_props.add(key=key, value=value)
    content = model.SerializeToString()
    _verify(content, network)
    write_atomically(target, content)
    return target


def _check_target(path: Path) -> None:
    """Only an earlier export is replaced."""
    import onnx
    from google.protobuf.message import DecodeError

    if not path.exists():
        return
    try:
        facts = onnx.load(path, format="protobuf", load_external_data=False).metadata_props
    except DecodeError, OSError:
        facts = []
    if not any(fact.key == "format" and fact.value.startswith(f"{FORMAT[0]}/") for fact in facts):
        raise ReliaMatchError(f"{path} exists and was not written by `reliamatch export`. Choose another --out.")


class _Probabilities(nn.Module):
    """Of float pictures with values from 0 to 255."""

    def __init__(self, network: Classifier) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def forward(self, resized: Tensor) -> Tensor:
        return self.network.backbone((resized - self.network.mean) / self.network.deviation).softmax(dim=1)


def _trace(network: Classifier) -> ModelProto:
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    chatter = logging.getLogger("torch.onnx")
    level = chatter.level
    chatter.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                _Probabilities(network).eval(),
                (torch.zeros(2, *network.shape),),
                input_names=["resized"],
                output_names=["probabilities"],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ReliaMatchError(f"torch cannot write {network.name} as ONNX: {reason}") from error
    finally:
        chatter.setLevel(level)
    ClearMetadataAndDocStringPass()(program.model)  # torch notes a traceback on each node, with this machine's paths
    return program.model_proto


def _resize_input(model: ModelProto, side: int) -> None:
    """Take uint8 (batch, height, width, 3), and resize with Pillow's bicubic filter: two passes, in whole levels."""
    import onnx

    bicubic = 'mode = "cubic", cubic_coeff_a = -0.5, antialias = 1, exclude_outside = 1'
    front = onnx.parser.parse_graph(f"""
        front (uint8[batch, height, width, 3] images) => (float[batch, 3, {side}, {side}] resized)
        <int64[1] in_side = {{{side}}}, float in_black = {{0}}, float in_white = {{255}}>
        {{
            in_planes = Transpose <perm = [0, 3, 1, 2]> (images)
            in_levels = Cast <to = 1> (in_planes)
            in_first_three = Shape <end = 3> (in_levels)
            in_narrow_shape = Concat <axis = 0> (in_first_three, in_side)
            in_across = Resize <{bicubic}> (in_levels, , , in_narrow_shape)
            in_across_whole = Round (in_across)
            in_narrow = Clip (in_across_whole, in_black, in_white)
            in_first_two = Shape <end = 2> (in_levels)
            in_square_shape = Concat <axis = 0> (in_first_two, in_side, in_side)
            in_down = Resize <{bicubic}> (in_narrow, , , in_square_shape)
            in_down_whole = Round (in_down)
            resized = Clip (in_down_whole, in_black, in_white)
        }}""")
    graph = model.graph
    for node in reversed(front.node):
        graph.node.insert(0, node)
    graph.initializer.extend(front.initializer)
    graph.input[0].CopyFrom(front.input[0])


def _name_classes(model: ModelProto, classes: list[str]) -> None:
    from onnx import TensorProto, helper

    graph = model.graph
    names = [name.encode() for name in classes]
    graph.initializer.append(
        TensorProto(name="class_names", data_type=TensorProto.STRING, dims=[len(names)], string_data=names)
    )
    graph.node.append(helper.make_node("ArgMax", ["probabilities"], ["class_number"], axis=1, keepdims=0))
    graph.node.append(helper.make_node("Gather", ["class_names", "class_number"], ["label"]))
    graph.output.insert(0, helper.make_tensor_value_info("label", TensorProto.STRING, ["batch"]))


def _verify(content: bytes, network: Classifier) -> None:
    """With another size and another number of pictures than were traced."""
    import onnxruntime

    side = network.shape[-1]
    blotches = np.random.default_rng(0).integers(0, 256, (3, 6, 6, 3), dtype=np.uint8)
    pictures = [Image.fromarray(colours).resize((2 * side + 1, side + 9)) for colours in blotches]
    expected = network.embed(as_batch(picture.resize((side, side)) for picture in pictures))[1].numpy()
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        (found,) = session.run(["probabilities"], {"images": np.array(pictures)})
    except Exception as error:  # onnxruntime's kinds share no other base
        raise ReliaMatchError(f"onnxruntime cannot run {network.name}: {error}") from error
    if not (gap := np.abs(found - expected).max()) <= TOLERANCE:
        raise ReliaMatchError(
            f"As ONNX, {network.name} gives probabilities that are {gap:.3f} off. Nothing is written."
        )
