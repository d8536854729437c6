"""`make test-cuda-libraries` runs these, since timm needs torchvision and so PyTorch's CUDA build."""

import csv
import json

import dask
import pytest

from benchmarks.gpu import ROOT
from benchmarks.side_by_side import cases
from tests.clusters import attached, gpuflow_command, rows

timm = pytest.importorskip("timm")

from PIL import Image  # noqa: E402
from safetensors.torch import save_model  # noqa: E402

from workflows import inference  # noqa: E402


def test_the_pretrained_model_recognises_its_samples_under_gpuflow(client, store, tmp_path):
    if not cases.runnable(["inference"], on_gpu=False):
        pytest.skip("the model hub cannot be reached")
    with attached(client, store, "1GB"):
        names, *batches = dask.compute(*inference.build(0.1, 0, tmp_path))
    assert inference.check([names, *batches]).startswith("All 4 images were recognised")
    with pytest.raises(AssertionError, match="was put in class"):
        inference.check([names[::-1], *batches])
    read = rows(store, function="read_batch", status="ok")
    assert sum(row["features"]["file_bytes"] for row in read) == sum((tmp_path / name).stat().st_size for name in names)


def test_a_users_own_model_and_images(tmp_path):
    for folder in ("model", "images"):
        (tmp_path / folder).mkdir()
    save_model(timm.create_model("resnet10t", num_classes=3), tmp_path / "model" / "model.safetensors")
    config = {"architecture": "resnet10t", "num_classes": 3, "pretrained_cfg": {"input_size": [3, 64, 64]}}
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    modes = {"a, b.PNG": "RGBA", "c.jpg": "CMYK", "d.tif": "L", "e.gif": "P", "f.bmp": "1"}
    for side, (name, mode) in enumerate(modes.items(), 1):
        Image.new(mode, (side**3, 50)).save(tmp_path / "images" / name)
    (tmp_path / "images" / "._c.jpg").write_text("not an image")

    script = [ROOT / "workflows" / "inference.py", "images", "--model", "model", "--batch", 2, "-o", "classes.csv"]
    done = gpuflow_command("run", "--backend", "host", "--devices", 1, *script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    table = list(csv.DictReader((tmp_path / "classes.csv").read_text().splitlines()))
    assert [row["image"] for row in table] == list(modes) and {row["class"] for row in table} <= {"0", "1", "2"}
    assert len(rows(tmp_path / "gpuflow-store", function="classify", status="ok")) == 3


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_bytes(b""), "cannot identify"),
        (lambda path: Image.new("I;16", (8, 8)).save(path), "more than 8 bits"),
        (
            lambda path: Image.new("L", (8, 8)).save(path, save_all=True, append_images=[Image.new("L", (8, 8))]),
            "pages",
        ),
    ],
)
def test_an_image_that_cannot_be_used_is_named(tmp_path, write, cause):
    write(tmp_path / "bad.tif")
    with pytest.raises(ValueError, match=rf"cannot read .*bad\.tif: .*{cause}"):
        inference.read_image(tmp_path / "bad.tif")


def test_a_model_folder_that_is_not_there(tmp_path):
    with pytest.raises(OSError, match="is no folder, and cannot be fetched"):
        inference.find_model(str(tmp_path / "missing"))
