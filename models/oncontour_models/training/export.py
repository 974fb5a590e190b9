"""Exporting a network or a training run as a bundle, with a parity check of each file."""

import hashlib
import logging
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from oncontour_core.errors import UnusableModel
from oncontour_core.files import create_directory_atomically
from oncontour_models.bundles.bundle import CARD_FILE, MANIFEST_FILE, Bundle, open_bundle
from oncontour_models.bundles.manifest import Calibration, Manifest, ModelMetadata, Task
from oncontour_models.evaluation.scores import SCORES_FILE, Score, read_scores
from oncontour_models.inference.engines import load_runtime
from oncontour_models.inference.engines.torchscript import encode_torchscript
from oncontour_models.inference.runtime import RuntimeSettings
from oncontour_models.networks.wrappers import Ensemble
from oncontour_models.training.calibration import fit_calibration
from oncontour_models.training.card import describe_stage, render_card
from oncontour_models.training.recipe import Recipe
from oncontour_models.training.run_directory import RunDirectory, TrainingPlan
from oncontour_models.training.weights import load_trained_network

Window = NDArray[np.float32]

_PARITY_TOLERANCE = 0.005  # in probability, at every voxel
_MIN_HALF_PRECISION_ELEMENTS = 4096


def export_bundle(
    network: nn.Module,
    model: ModelMetadata,
    example: Window,
    directory: Path,
    *,
    refiner: tuple[nn.Module, Window] | None = None,
    half_precision: bool = False,
) -> Bundle:
    """Write the networks and the manifest into `directory`. The card is the caller's.

    `example` is one window of a real scan, (1, channels, z, y, x), and `refiner` the second stage
    with its own. `half_precision` stores large tensors as float16, which halves the files and
    leaves the arithmetic alone. Raises `UnusableModel` if a file's output is not its network's.
    """
    stages = {"model": (network, example)} | ({"refiner": refiner} if refiner else {})
    files: dict[str, bytes] = {}
    for stage, (module, window) in stages.items():
        has_coarse_pass = stage == "model" and bool(model.task.scout_zyx)
        encoded = _encode_network(module, window, dynamic_size=has_coarse_pass, half=half_precision)
        files |= {stage + suffix: content for suffix, content in encoded.items()}
    manifest = Manifest.model_validate(
        {
            "format": 2,
            **model.model_dump(include=set(ModelMetadata.model_fields)),
            "files": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
        }
    )
    for name, data in files.items():
        (directory / name).write_bytes(data)
    (directory / MANIFEST_FILE).write_text(
        manifest.model_dump_json(indent=2) + "\n", encoding="utf-8"
    )
    bundle = open_bundle(directory)
    check_parity(bundle, network, example)
    if refiner and bundle.refiner:
        check_parity(bundle.refiner, *refiner)
    return bundle


def check_parity(bundle: Bundle, network: nn.Module, example: NDArray[np.float32]) -> None:
    """Raise `UnusableModel` unless each file of `bundle` predicts as `network` on `example`."""
    runtimes = {
        engine: load_runtime(bundle, RuntimeSettings(engine=engine, precision="f32"))
        for engine in ("openvino", "torchscript")
    }
    for _, rows, columns in bundle.manifest.task.window_shapes:
        y, x = (example.shape[3] - rows) // 2, (example.shape[4] - columns) // 2
        window = np.ascontiguousarray(example[..., y : y + rows, x : x + columns])
        with torch.no_grad():
            expected = network(torch.from_numpy(window)).softmax(dim=1)
        for engine, runtime in runtimes.items():
            actual = torch.tensor(runtime.predict(window)).softmax(dim=1)
            if not (difference := float((actual - expected).abs().max())) <= _PARITY_TOLERANCE:
                raise UnusableModel(
                    f"Under {engine} the export's probabilities are up to {difference:.3g} "
                    f"away from the trained one's, and {_PARITY_TOLERANCE} is allowed.",
                    code="export_mismatch",
                )


def _encode_network(
    network: nn.Module, example: Window, *, dynamic_size: bool, half: bool
) -> dict[str, bytes]:
    network.eval().requires_grad_(False)
    window = torch.from_numpy(example)
    weights = {
        name: tensor.to(
            torch.float16
            if half and tensor.numel() >= _MIN_HALF_PRECISION_ELEMENTS
            else tensor.dtype,
            memory_format=torch.contiguous_format,
            copy=True,  # safetensors refuses tensors that share memory
        )
        for name, tensor in network.state_dict().items()
    }
    with warnings.catch_warnings(action="ignore"):  # deprecations within torch's own exporters
        return {
            ".onnx": _encode_onnx(network, window, dynamic_size=dynamic_size, half=half),
            ".ts": encode_torchscript(network, window, weights),
            ".safetensors": safetensors.torch.save(weights),
        }


def _encode_onnx(network: nn.Module, window: Tensor, *, dynamic_size: bool, half: bool) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program = torch.onnx.export(
        network,
        (torch.cat([window, window]),),  # the exporter would take a batch of 1 for a fixed size
        input_names=["image"],
        output_names=["logits"],
        dynamic_shapes=[{0: "batch", 3: "y", 4: "x"} if dynamic_size else {0: "batch"}],
        verbose=False,
    )
    if program is None:
        raise UnusableModel("The ONNX exporter returned no model.", code="export_failed")
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output):
        del part.metadata_props[:]  # stack traces, with the paths of the machine that trained it
    if half:
        _store_as_half(graph)
    return bytes(model.SerializeToString())


def _store_as_half(graph: onnx.GraphProto) -> None:
    """Runtimes fold each cast back to float32 when they load the graph."""
    for tensor in graph.initializer:
        values, name = onnx.numpy_helper.to_array(tensor), tensor.name
        if values.dtype == np.float32 and values.size >= _MIN_HALF_PRECISION_ELEMENTS:
            tensor.CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float16), f"{name}.f16"))
            cast = onnx.helper.make_node(
                "Cast", [tensor.name], [name], f"{name}.cast", to=onnx.TensorProto.FLOAT
            )
            graph.node.insert(0, cast)


@dataclass(frozen=True, eq=False)
class _TrainedStage:
    network: nn.Module
    example: Window
    calibration: Calibration | None
    description: str


def export_run(run: RunDirectory, output_directory: Path, folds: list[int] | None = None) -> Bundle:
    """Write the bundle `output_directory` from the `folds` of `run`, or from all.

    A fold that is not finished gives the weights of its last checkpoint, and no scores.
    """
    plan = run.read_plan()
    recipe, folds = plan.recipe, folds or list(range(len(plan.validation_patients)))
    detector, refiner = _load_stage(run, recipe, folds), None
    rows = {"Network": detector.description}
    if refiner_recipe := recipe.refiner_recipe:
        refiner = _load_stage(run.refiner, refiner_recipe, folds)
        rows["Refiner"] = refiner.description
    model = recipe.model_copy(update={"task": _complete_task(plan, detector, refiner)})
    with create_directory_atomically(output_directory) as staging_directory:
        bundle = export_bundle(
            detector.network,
            model,
            detector.example,
            staging_directory,
            refiner=(refiner.network, refiner.example) if refiner else None,
            half_precision=recipe.half_precision_files,
        )
        card = render_card(bundle, plan, rows, _read_fold_scores(run, recipe, folds))
        (staging_directory / CARD_FILE).write_text(card, encoding="utf-8")
    return open_bundle(output_directory)


def _load_stage(run: RunDirectory, recipe: Recipe, folds: list[int]) -> _TrainedStage:
    members = [load_trained_network(run, recipe, fold) for fold in folds]
    results = [result for fold in folds if (result := run.read_fold_result(fold))]
    return _TrainedStage(
        members[0] if len(members) == 1 else Ensemble(members),
        np.load(run.example_path)["window"].astype(np.float32),
        fit_calibration([point for result in results for point in result.calibration_points]),
        describe_stage(recipe, members, results),
    )


def _read_fold_scores(run: RunDirectory, recipe: Recipe, folds: list[int]) -> list[Score]:
    if recipe.refiner:  # each fold's own file scores the detector alone
        is_scored = run.is_finished and run.refiner.is_finished
        paths = [run.path / SCORES_FILE] if is_scored else []
    else:
        paths = [
            run.get_fold_directory(fold) / SCORES_FILE
            for fold in folds
            if run.read_fold_result(fold)
        ]
    return [score for path in paths for score in read_scores(path) if score.fold in folds]


def _complete_task(
    plan: TrainingPlan, detector: _TrainedStage, refiner: _TrainedStage | None
) -> Task:
    """Return the recipe's task, with what only the data could tell."""
    task = plan.recipe.task
    validity = {"training_ranges": plan.data.training_ranges} | (
        {"planes": plan.data.planes} if task.is_planar else {}
    )
    changes: dict[str, object] = {"validity": task.validity.model_copy(update=validity)}
    if detector.calibration:
        changes["clean_up"] = task.clean_up.model_copy(update={"calibration": detector.calibration})
    if task.refiner and refiner and refiner.calibration:
        changes["refiner"] = task.refiner.model_copy(update={"calibration": refiner.calibration})
    return task.model_copy(update=changes)
