"""Classify a folder of images of any sizes with a pretrained network, in batches. Each worker loads the network once.

    gpuflow run --devices all workflows/inference.py [FOLDER] [--model NAME_OR_FOLDER] [--batch N] [-o OUTPUT.csv]

Without a folder it takes the photographs and micrographs that ship with scikit-image.
"""

import argparse
import csv
import functools
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import dask
import numpy as np
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from gpuflow import array_module

MODEL = "timm/resnet18.a1_in1k"
SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
SAMPLES = Path(str(files("skimage"))) / "data"
#: Two of the samples, and the classes of ImageNet that are right for them: cats; espresso and cup.
SUBJECTS = {"chelsea": range(281, 286), "coffee": (967, 968)}


def find_model(name: str) -> Path:
    """A folder with config.json and model.safetensors. It is fetched here, so that the workers need no network."""
    if Path(name).is_dir():
        return Path(name).absolute()
    try:
        return [Path(hf_hub_download(name, file)).parent for file in ("config.json", "model.safetensors")][-1]
    except Exception as error:  # the hub's HTTP client has errors of its own, and changes between releases
        raise OSError(f"the model {name} is no folder, and cannot be fetched from the hub: {error}") from None


@functools.cache
def load_model(folder: Path, device: str) -> Any:
    return timm.create_model(f"local-dir:{folder}", pretrained=True).to(device).eval()


def read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            # A camera's JPEG (MPO) may carry a preview as a second frame.
            if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
                raise ValueError("it has several pages or frames; save each as a file of its own")
            if image.mode.startswith(("I", "F")):
                raise ValueError("it has more than 8 bits for each pixel; scale it to 8")
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def read_batch(paths: Sequence[Path], preparation: dict[str, Any]) -> Any:
    transform = timm.data.create_transform(**preparation)
    return np.stack([transform(read_image(path)) for path in paths])


def classify(batch: Any, model_folder: Path) -> list[tuple[int, float]]:
    """Each image's likeliest class, and its probability."""
    device = "cpu" if array_module() is np else "cuda"
    model = load_model(model_folder, device)
    with torch.inference_mode():
        best = model(torch.tensor(batch, device=device)).softmax(dim=1).max(dim=1)
    return list(zip(best.indices.tolist(), best.values.tolist(), strict=True))


def preparation_for(model_folder: Path) -> Any:
    """The scaling, cropping and colours that the network was trained for."""
    return timm.data.resolve_model_data_config(load_model(model_folder, "cpu"))


def in_batches(paths: Sequence[Path], model_folder: Path, size: int) -> list[Any]:
    preparation = preparation_for(model_folder)
    batches = [dask.delayed(read_batch)(paths[at : at + size], preparation) for at in range(0, len(paths), size)]
    return [dask.delayed(classify)(batch, model_folder) for batch in batches]


def agrees_with_the_cpu(path: Path, model_folder: Path, label: int, probability: float) -> bool:
    """With the image alone. A GPU's convolutions keep only about three digits."""
    batch = torch.tensor(read_batch([path], preparation_for(model_folder)))
    with torch.inference_mode():
        expected = load_model(model_folder, "cpu")(batch)[0].softmax(dim=0)
    return all(abs(float(each) - probability) < 0.01 for each in (expected[label], expected.max()))


def build(scale: float = 1.0, seed: int = 0, workdir: Path = Path()) -> list[Any]:
    """Copies of the samples with known subjects, from thumbnails to 12 megapixels."""
    random, paths = np.random.default_rng(seed), []
    for index in range(max(int(48 * scale), 4)):
        subject, zoom = list(SUBJECTS)[index % len(SUBJECTS)], min(0.6 * (1 + random.pareto(1.2)), 7)
        paths.append(workdir.absolute() / f"{subject}-{index}.jpg")
        ImageOps.scale(read_image(SAMPLES / f"{subject}.png"), zoom).save(paths[-1], quality=90)
    size = max(round(8 * scale**0.5 * random.uniform(0.8, 1.2)), 2)
    return [[path.name for path in paths], *in_batches(paths, find_model(MODEL), size)]


def check(results: Sequence[Any]) -> str:
    names, *batches = results
    for name, (label, _) in zip(names, (each for batch in batches for each in batch), strict=True):
        assert label in SUBJECTS[name.split("-")[0]], f"{name} was put in class {label}"
    return f"All {len(names)} images were recognised, in {len(batches)} batches."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=SAMPLES)
    parser.add_argument("--model", default=MODEL, help=f"a timm model on the hub, or its folder (default: {MODEL})")
    parser.add_argument("--batch", type=int, default=8, help="images in each task (default: 8)")
    parser.add_argument("-o", "--output", type=argparse.FileType("w"), default=sys.stdout, help="a CSV file")
    options = parser.parse_args()
    if options.batch < 1:
        parser.error("--batch must be at least 1")
    try:
        suffixes = (".jpg", ".png") if options.folder == SAMPLES else SUFFIXES  # its other files have several frames
        # macOS leaves a hidden `._name.png` beside each image that it copies.
        named = (path for path in options.folder.iterdir() if path.suffix.lower() in suffixes and path.name[0] != ".")
        if not (paths := sorted(path.absolute() for path in named if not path.is_dir())):
            raise ValueError(f"{options.folder} has no images ({', '.join(SUFFIXES)})")
        model_folder = find_model(options.model)
        found = [each for batch in dask.compute(*in_batches(paths, model_folder, options.batch)) for each in batch]
    except (OSError, ValueError) as error:
        sys.exit(f"inference: {error}")
    for index in {0, len(paths) // 2, len(paths) - 1}:
        if not agrees_with_the_cpu(paths[index], model_folder, *found[index]):
            sys.exit(f"inference: the result for {paths[index]} differs from the CPU's for that image alone")
    subset = timm.data.infer_imagenet_subset(load_model(model_folder, "cpu"))
    describe = timm.data.ImageNetInfo(subset).index_to_description if subset else str
    table = [
        (path.name, describe(label), f"{probability:.3f}")
        for path, (label, probability) in zip(paths, found, strict=True)
    ]
    csv.writer(options.output, lineterminator="\n").writerows([("image", "class", "probability"), *table])


if __name__ == "__main__":
    main()
