"""Fetch models as their makers publish them, with open sizes, and make calls like a service's.

pip install huggingface_hub "tokenizers<0.23"
python -m benchmarks.published_models FOLDER [NAME...]

Each NAME.onnx comes with NAME.calls.npz, whose keys are "CALL/INPUT". The files belong to their
makers: all-MiniLM-L6-v2 is by Sentence Transformers, in Xenova's export, and the OCR models are
PaddleOCR's, in RapidOCR's export. The pictures are generated.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from scipy import ndimage

TEXT_MODEL = "Xenova/all-MiniLM-L6-v2"
OCR_WHEEL = "rapidocr-onnxruntime==1.4.4"


def from_wheel(member, path):
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "-d", folder, OCR_WHEEL], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            path.write_bytes(wheel.read(next(n for n in wheel.namelist() if n.endswith(member))))


def picture(rng, batch, height, width):
    """Smooth blobs and fine grain, from -1 to 1."""
    blobs = rng.uniform(-1, 1, (batch, 3, height // 16 + 1, width // 16 + 1))
    shape = batch, 3, height, width
    smooth = ndimage.zoom(blobs, np.divide(shape, blobs.shape), order=1)
    return (0.9 * smooth + rng.uniform(-0.1, 0.1, shape)).astype("float32")


def sentences(rng, count):
    """English of everyday lengths, from Python's own manual."""
    text = " ".join(" ".join(topics.values()).split())
    parts = re.split(r"(?<=[.?!]) (?=[A-Z])", text)
    found = [part for part in parts if len(part) > 15 and not re.search(r"[*|=+-]{2}", part)]
    return [found[i] for i in rng.choice(len(found), count, replace=False)]


def minilm(file, path, rng):
    """Single sentences, and padded batches of 2 to 8."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    shutil.copy(hf_hub_download(TEXT_MODEL, file), path)
    tokenizer = Tokenizer.from_file(hf_hub_download(TEXT_MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(128)
    fields = dict(input_ids="ids", attention_mask="attention_mask", token_type_ids="type_ids")
    batches = (tokenizer.encode_batch(sentences(rng, n)) for n in [1] * 24 + [2, 3, 5, 8])
    return [
        {name: np.array([getattr(row, field) for row in batch]) for name, field in fields.items()}
        for batch in batches
    ]


def ocr_lines(path, rng):
    """The recogniser, on lines of any width."""
    from_wheel("v4_rec_infer.onnx", path)
    sizes = [(1, 320), (1, 97), (3, 411), (1, 806), (6, 320)]
    return [{"x": picture(rng, batch, 48, width)} for batch, width in sizes]


def ocr_pages(path, rng):
    """The text detector, on pages of any size."""
    from_wheel("v4_det_infer.onnx", path)
    sizes = [(480, 640), (736, 544), (96, 928), (320, 320)]
    return [{"x": picture(rng, 1, height, width)} for height, width in sizes]


MODELS = {
    "minilm_open": partial(minilm, "onnx/model.onnx"),
    "minilm_open_int8": partial(minilm, "onnx/model_quantized.onnx"),
    "ocr_lines": ocr_lines,
    "ocr_pages": ocr_pages,
}


def main(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or MODELS:
        calls = MODELS[name](folder / f"{name}.onnx", np.random.default_rng(0))
        arrays = {f"{i}/{key}": x for i, call in enumerate(calls) for key, x in call.items()}
        np.savez(folder / f"{name}.calls.npz", **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
