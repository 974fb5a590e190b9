import numpy as np
import pytest

from oncontour_core.errors import UnusableModel
from oncontour_core.imaging.measures import compute_dice
from oncontour_core.imaging.structures.roi import Roi, union
from oncontour_models.bundles.catalogue import ModelCatalogue
from oncontour_models.inference.cuda import CudaDriver, list_missing_requirements
from oncontour_models.inference.engines.onnxruntime import convert_to_half_precision
from oncontour_models.inference.runtime import RuntimeSettings
from oncontour_models.inference.segmenter import Segmenter
from tests.support import scans
from tests.support.environment import find_program
from tests.support.errors import raises_code

SHIPPED = ModelCatalogue().find_bundle("lung-ct")
ON_GPU = [
    pytest.param(engine, "cuda", marks=pytest.mark.gpu) for engine in ("onnxruntime", "torchscript")
]


def segment_phantom(segmenter):
    scan = scans.make_coarse_thorax().crop(np.s_[24:42, :, :])
    return union(
        [Roi("", lesion.mask) for lesion in segmenter.segment_scan(scan).lesions], scan.grid
    )


@pytest.fixture(scope="module")
def reference():
    return segment_phantom(Segmenter.load(SHIPPED, RuntimeSettings(precision="f32")))


@pytest.mark.parametrize(
    ("engine", "device"),
    [*((engine, "cpu") for engine in ("openvino", "onnxruntime", "torchscript")), *ON_GPU],
)
def test_engines_agree_with_float32_reference(reference, engine, device):
    assert reference.volume_cc > 15
    assert (
        compute_dice(
            segment_phantom(Segmenter.load(SHIPPED, RuntimeSettings(engine=engine, device=device))),
            reference,
        )
        > 0.99
    )


@pytest.mark.parametrize(("engine", "device"), ON_GPU[1:])
def test_batch_too_large_for_gpu_is_reduced(reference, engine, device):
    import torch

    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3e9 / torch.cuda.mem_get_info()[1])
    try:
        segmenter = Segmenter.load(SHIPPED, RuntimeSettings(engine=engine, device=device, batch=64))
        assert compute_dice(segment_phantom(segmenter), reference) > 0.99
        assert segmenter.runtime.batch_size < 64
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.onnxruntime
@pytest.mark.filterwarnings("ignore")
def test_half_precision_graph_keeps_float32_interface():
    import onnx
    import onnxruntime

    converted = convert_to_half_precision(SHIPPED.read_weights("model.onnx"))
    session = onnxruntime.InferenceSession(converted, providers=["CPUExecutionProvider"])
    assert {tensor.type for tensor in (*session.get_inputs(), *session.get_outputs())} == {
        "tensor(float)"
    }
    assert onnx.TensorProto.FLOAT16 in {
        tensor.data_type for tensor in onnx.load_from_string(converted).graph.initializer
    }


@pytest.mark.parametrize("engine", ["onnxruntime", "torchscript"])
def test_missing_gpu_raises_without_cpu_fallback(engine):
    if find_program("nvidia-smi"):
        pytest.skip("this machine has a GPU")
    with raises_code("cuda_unavailable", UnusableModel, match="NVIDIA driver"):
        Segmenter.load(SHIPPED, RuntimeSettings(engine=engine, device="cuda"))


@pytest.mark.parametrize(
    ("driver", "libraries", "expected_text"),
    [
        (None, [], "No NVIDIA driver"),
        (CudaDriver(12080, (8, 0)), [], "only CUDA 12.8"),
        (CudaDriver(13000, None), [], "finds no GPU"),
        (CudaDriver(13000, (7, 0)), [], "capability 7.0"),
        (CudaDriver(13000, (7, 5)), ["libabsent.so.13"], "libabsent.so.13"),
    ],
)
def test_diagnosis_names_only_missing_requirement(driver, libraries, expected_text):
    (cause,) = list_missing_requirements(driver, libraries)
    assert expected_text in cause
