"""A warm `POST /segment`, from the zip's first byte to the RTSTRUCT's last, against the baseline.

python -m benchmarks.whole_scan [--paper] [--plain] [--raw] [--gpu ENGINE] [--rounds N] [ZIP ...]

With `--raw`, and on a GPU, the zips are first stored again with no compression of either kind.
"""

import argparse
import io
import tempfile
import zipfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pydicom
from pydicom import uid

from benchmarks.baseline import Baseline
from benchmarks.bundles import write_untrained_bundle
from benchmarks.timing import measure_median_seconds
from oncontour.temporary_service import ServiceClient, run_temporary_service
from oncontour_core.imaging.dicom.codecs import PLUGIN_NAME
from oncontour_models.bundles.catalogue import ModelCatalogue
from oncontour_models.training.recipe import load_recipe
from tests.support.environment import SHARED_DATA


def write_uncompressed_zip(scan: Path, directory: Path) -> Path:
    with zipfile.ZipFile(scan) as source, zipfile.ZipFile(directory / scan.name, "w") as target:
        for name in source.namelist():
            dataset = pydicom.dcmread(io.BytesIO(source.read(name)))
            if dataset.file_meta.TransferSyntaxUID not in uid.UncompressedTransferSyntaxes:
                dataset.decompress(decoding_plugin=PLUGIN_NAME, generate_instance_uid=False)
            with target.open(name, "w") as member:
                dataset.save_as(content := io.BytesIO())
                member.write(content.getvalue())
    return directory / scan.name


def post_scan(client: ServiceClient, scan: Path) -> bytes:
    headers = {"Accept": "application/dicom", "Content-Length": str(scan.stat().st_size)}
    with scan.open("rb") as file:
        chunks = iter(partial(file.read, 2**20), b"")
        return (
            client.http.post("/segment", content=chunks, headers=headers).raise_for_status().content
        )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--paper", action="store_true")
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--raw", action="store_true")
    parser.add_argument(
        "--gpu", action="append", choices=["onnxruntime", "torchscript"], default=[]
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("scans", nargs="*", type=Path)
    options = parser.parse_args()
    device = "cuda" if options.gpu else "cpu"
    recipe = (
        load_recipe("lung-ct-paper", ["task.mirrors=[]"])
        if options.paper
        else load_recipe("lung-ct-compact")
    )
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if options.paper:
            write_untrained_bundle(recipe, directory / "models" / recipe.name)
        bundle = ModelCatalogue(directory / "models").find_bundle(recipe.name)
        clients = {}
        for engine in options.gpu or ["openvino"]:
            (config := directory / f"{engine}.toml").write_text(
                f"models_dir = '{directory / 'models'}'\ndefault_model = '{recipe.name}'\n"
                f"runtime = {{ engine = '{engine}', device = '{device}' }}"
            )
            clients[engine] = stack.enter_context(
                run_temporary_service(directory / engine, "--config", str(config))
            )
        kinds = ["tuned", "plain"] if options.plain else ["tuned"]
        baselines = {
            kind: Baseline(bundle, recipe, tuned=kind == "tuned", device=device) for kind in kinds
        }
        for scan in options.scans or sorted(SHARED_DATA.glob("lung-check/*.zip")):
            scan = write_uncompressed_zip(scan, directory) if options.raw or options.gpu else scan
            candidates = {
                name: partial(post_scan, client, scan) for name, client in clients.items()
            }
            for warm_up in (
                *candidates.values(),
                *(baseline.warm_up for baseline in baselines.values()),
            ):
                warm_up()
            candidates |= {
                name: partial(baseline.contour_scan, scan) for name, baseline in baselines.items()
            }
            seconds = dict(
                zip(
                    candidates,
                    measure_median_seconds(
                        *candidates.values(), round_count=options.rounds, is_warm=True
                    ),
                    strict=True,
                )
            )
            for engine, client in clients.items():
                ratios = (
                    f"{kind} {seconds[kind]:.2f} s ({seconds[kind] / seconds[engine]:.1f}×)"
                    for kind in kinds
                )
                print(
                    f"{scan.stem}, {recipe.name}: {engine} {seconds[engine]:.2f} s",
                    *ratios,
                    sep=", ",
                )
                print(f"  {client.segment_scan(scan)[0].timing}")


if __name__ == "__main__":
    main()
