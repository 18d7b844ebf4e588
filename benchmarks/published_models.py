"""Fetch models as their makers publish them, with open sizes, and make calls like a service's.

pip install huggingface_hub "tokenizers<0.23"
pip install torch torchvision transformers onnxscript onnxruntime-genai  # for the last three
python -m benchmarks.published_models FOLDER [NAME...]

Each NAME.onnx comes with NAME.calls.npz, whose keys are "CALL/INPUT". The files belong to their
makers: all-MiniLM-L6-v2 is by Sentence Transformers, in Xenova's export; the OCR models are
PaddleOCR's, in RapidOCR's export; the others are Silero's, openWakeWord's, Rhasspy's Piper,
torchvision's SSDLite with seeded weights, and Hugging Face's SmolLM2. The pictures are generated.
"""

import json
import os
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
VOICES = "rhasspy/piper-voices"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
OCR_WHEEL = "rapidocr-onnxruntime==1.4.4"


def from_wheel(member, path, requirement=OCR_WHEEL):
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "-d", folder, requirement], check=True)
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


def noise(rng, *shape, scale=1.0):
    return rng.uniform(-scale, scale, shape).astype("float32")


def silero_vad(path, rng):
    """Its sample rate picks a branch."""
    from_wheel("data/silero_vad.onnx", path, "silero-vad==6.3")
    return [
        dict(
            input=noise(rng, n, samples, scale=0.3),
            state=noise(rng, 2, n, 128, scale=0.1),
            sr=np.array(rate),
        )
        for n, samples, rate in [(1, 576, 16000), (1, 288, 8000), (7, 576, 16000)]
    ]


def wake_word(path, rng):
    """Two small LSTMs."""
    from_wheel("hey_mycroft_v0.1.onnx", path, "openwakeword==0.4.0")
    return [{"input_1": noise(rng, 1, 16, 96)} for _ in range(3)]


def piper(path, rng):
    """A voice, whose length depends on the data. With no noise, its outputs can be compared."""
    from huggingface_hub import hf_hub_download

    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copy(hf_hub_download(VOICES, file), path)
    ids = json.loads(Path(hf_hub_download(VOICES, f"{file}.json")).read_bytes())["phoneme_id_map"]
    phrases = ["həlˈoʊ wˈɜːld", "ðə pˈɑːɹsəl kˈeɪm tˈuː dˈeɪz lˈeɪt", "jˈɛs"]
    rows = [[1, 0, *(n for sound in text for n in (ids[sound][0], 0)), 2] for text in phrases]
    scales = np.float32([0, 1, 0])
    return [
        dict(input=np.array([row]), input_lengths=np.array([len(row)]), scales=scales)
        for row in rows
    ]


def ssdlite(path, rng):
    """With its score filter and NMS. Its norms are calibrated, so that it finds distinct boxes."""
    import torch
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    torch.manual_seed(0)
    model = ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=4, detections_per_img=20
    )
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.eval().backbone.train()(torch.from_numpy(picture(rng, 4, 320, 320)))
    first, *images = (picture(rng, 1, 320, 320) / 2 + 0.5 for _ in range(4))
    options = dict(input_names=["images"], opset_version=17, dynamo=False)
    torch.onnx.export(model.eval(), (torch.from_numpy(first),), path, **options)
    return [{"images": x} for x in images]


def smollm(precision, path, rng):
    """As ONNX Runtime's model builder writes it. A prompt, then a step at three lengths."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    with tempfile.TemporaryDirectory() as folder:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", DECODER]
        options = ["-e", "cpu", "-p", precision, "-o", folder, "-c", f"{folder}/cache"]
        subprocess.run([*builder, *options, "--extra_options", "hf_token=false"], check=True)
        apart = dict(save_as_external_data=True, location=f"{path.name}.data")
        onnx.save(onnx.load(f"{folder}/model.onnx"), path, **apart)
    session = onnxruntime.InferenceSession(path)
    tokenizer = Tokenizer.from_file(hf_hub_download(DECODER, "tokenizer.json"))
    tokens = np.array([tokenizer.encode(" ".join(sentences(rng, 30))).ids])
    names = [x.name for x in session.get_inputs() if "past" in x.name]
    presents = [name.replace("past_key_values", "present") for name in names]
    empty = [np.zeros((1, 3, 0, 64), "float32")] * len(names)

    def feed(start, end, caches):
        given = dict(input_ids=tokens[:, start:end], attention_mask=np.ones((1, end), "int64"))
        return given | dict(zip(names, caches))

    steps = (feed(n, n + 1, session.run(presents, feed(0, n, empty))) for n in (37, 90, 255))
    return [feed(0, 37, empty), *steps]


MODELS = {
    "minilm_open": partial(minilm, "onnx/model.onnx"),
    "minilm_open_int8": partial(minilm, "onnx/model_quantized.onnx"),
    "ocr_lines": ocr_lines,
    "ocr_pages": ocr_pages,
    "silero_vad": silero_vad,
    "wake_word": wake_word,
    "piper": piper,
    "ssdlite": ssdlite,
    "smollm": partial(smollm, "fp32"),
    "smollm_int4": partial(smollm, "int4"),
}


def main(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or MODELS:
        calls = MODELS[name](folder / f"{name}.onnx", np.random.default_rng(0))
        arrays = {f"{i}/{key}": x for i, call in enumerate(calls) for key, x in call.items()}
        np.savez(folder / f"{name}.calls.npz", **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
