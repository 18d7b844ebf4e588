"""Make the README's picture, the top of a plan's report. It needs Chromium.

python -m benchmarks.report_picture out/plan.json
"""

import argparse
import tempfile
from pathlib import Path

from PIL import Image, ImageChops

from tests.support import browser
from tvm_graph_tuner_ext import Plan
from tvm_graph_tuner_ext.report import page_of

MARGIN = 16
UP_TO_THE_GRAPH = "<style>.tgt-graph ~ * { display: none }</style></head>"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("-o", "--output", type=Path, default="docs/images/report.png")
    args = parser.parse_args()
    if not browser.CHROMIUM:
        parser.error("chromium is not on PATH; run .ci/browser")
    with tempfile.TemporaryDirectory() as scratch:
        page = Path(scratch, "page.html")
        shot = Path(scratch, "shot.png")
        html = page_of(Plan.load(args.plan)).replace("</head>", UP_TO_THE_GRAPH)
        page.write_text(html, encoding="utf-8")
        flags = f"--screenshot={shot}", "--window-size=1220,2400", "--disable-lcd-text"
        browser.open_page(page.as_uri(), *flags, "--force-device-scale-factor=1.5")
        image = Image.open(shot).convert("RGB")
    bottom = ImageChops.invert(image).getbbox()[3] + MARGIN
    args.output.parent.mkdir(parents=True, exist_ok=True)
    image = image.crop((0, 0, image.width, bottom))
    image.quantize(128, Image.Quantize.MAXCOVERAGE).save(args.output, optimize=True)
    print(f"wrote {args.output}, {args.output.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
