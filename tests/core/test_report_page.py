"""The pages of plans and profiles, and the report command."""

import base64
import json
import re
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import matplotlib
import pytest

from tests.support import browser
from tests.support.plans import A, B, conv, kernel, move, op, plan_of
from tests.support.profiles import made_up_samples, some_transforms
from tvm_graph_tuner_ext import CostModel, TunerError, TunerWarning
from tvm_graph_tuner_ext.cli.report import report
from tvm_graph_tuner_ext.planning.parts import Check, SearchResult, Timing
from tvm_graph_tuner_ext.report import leave_page, page_of, plan_page, plots

HOSTILE = (
    "\"'></title></svg></td><script>document.title='run'</script>"
    '<img id="planted" src="planted.png">{{ 7 * 7 }}$\\bad$'
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def links(self):
        return [a[key] for _, a in self.tags for key in ("src", "href") if key in a]

    def plots(self):
        images = (a["src"].partition(",")[2] for tag, a in self.tags if tag == "img")
        return [base64.b64decode(image).decode() for image in images]


def small_plan(**fields):
    layers = [conv(name="stem"), op("nn.relu", 0), conv(1, fastest=kernel(B, B, 8e-5, "record"))]
    conversions = [move("NCHW", A, None, 0), move(A, "NCHW", 2, 3, source="measured")]
    return plan_of(layers, conversions, **fields)


def test_a_measured_plan_shows_everything():
    page = Page(page_of(small_plan(timing=Timing("Some CPU", 3e-3, 1.2e-3))))
    for text in ["2.50×", "Measured on Some CPU", "stem", "It would save 20.0 µs", "from the log"]:
        assert text in page.text
    assert "from the input to layer 1" in page.text and "from layer 2 to the output" in page.text
    assert sum(a.get("class") == "tgt-transform" for _, a in page.tags) == 2
    (plot,) = page.plots()
    assert set(re.findall(r"<!-- (\w+, \w+) -->", plot)) == {
        "kernel, measured",
        "transform, measured",
        "transform, predicted",
    }
    assert all(link.startswith("data:") for link in page.links())


UNTUNED = dict(
    untuned=True, timing=Timing("CPU", 3e-3, 1e-3), conversions=[move(A, B, None, source="default")]
)


@pytest.mark.parametrize(
    "plan, said",
    [
        (small_plan(), "Not measured"),
        (small_plan(timing=Timing("CPU", None, 1e-3)), "the baseline could not run"),
        (replace(small_plan(), **UNTUNED), "TVM's choice"),
        (small_plan(optimal=False, lower_bound=5e-4), "no plan costs under 0.500 ms"),
        (plan_of([op("nn.softmax", layout=None)], notes=["nothing to tune"]), "Nothing to tune."),
        (plan_of([conv(chosen=kernel(seconds=0.0, source="default"))]), "untimed"),
        (plan_of([conv(chosen=kernel(seconds=5e-4, source="default"))]), "~50.0%"),
        (plan_of([]), "0 transforms"),
        (plan_of([], [move("NCHW", "NHWC", None, 0)]), "from the input to the output"),
    ],
)
def test_other_plans_claim_no_speed_up(plan, said):
    text = Page(page_of(plan)).text
    assert said in text and "speed-up, measured" not in text


def test_a_page_leads_with_the_model_its_times_and_its_check():
    timing = Timing("CPU", None, 1.2e-3, 3e-3, "ONNX Runtime 1.32")
    check = Check("ONNX Runtime 1.32", 2e-6, "float32", unexercised=("the output 'boxes'",))
    plan = small_plan(timing=timing, check=check, model_name="net.onnx")
    top = page_of(replace(plan, search=SearchResult(9, 3.0, True, 0.042))).partition("<h2>")[0]
    said = "net.onnx", "1.20 ms", "3.00 ms", "2.50×", "Checked", "2e-06", "4.2%", "never exercised"
    assert re.search(".*".join(map(re.escape, said)), Page(top).text, re.DOTALL)
    assert "ptimal" not in top


def test_estimates_are_never_shown_as_times():
    estimated = kernel(seconds=5e-4, source="default")
    plan = plan_of([conv(chosen=estimated, fastest=kernel(B, B, 4e-4))], [move("NCHW", A, None, 0)])
    page = Page(page_of(plan))
    assert not re.search(r"\d [µm]s", page.text + str(plan) + repr(plan))
    assert "promise no speed" in page.text and "% of the estimate" in page.plots()[0]


@pytest.mark.skipif(not browser.CHROMIUM, reason="chromium is not on PATH; run .ci/browser")
def test_in_a_browser_labels_stay_inside_their_boxes(tmp_path):
    layers = [conv(), *(op(name, i) for i, name in enumerate(["sigmoid", "multiply", "W" * 60]))]
    script = """<script>
        const inside = (a, b) => a.left >= b.left && a.right <= b.right && a.top >= b.top
            && a.bottom <= b.bottom;
        document.title = [...document.querySelectorAll(".tgt-label > div")].map(line =>
            getComputedStyle(line).overflow == "hidden" && inside(line.getBoundingClientRect(),
                line.closest("g").querySelector("rect").getBoundingClientRect())).join()</script>"""
    plan = plan_of(layers, [move(B, B, None, 0)])
    (tmp_path / "page.html").write_text(plan._repr_html_() + script, encoding="utf-8")
    done = browser.open_page((tmp_path / "page.html").as_uri(), "--dump-dom")
    assert re.search("<title>(true,){6}true</title>", done.stdout)


def test_a_long_plan_keeps_its_slowest_rows(monkeypatch):
    monkeypatch.setattr(plan_page, "MAX_ROWS", 2)
    layers = [conv(chosen=kernel(seconds=s), name=f"takes-{s}") for s in (3, 1, 4, 2)]
    html = page_of(plan_of(layers))
    assert re.findall("<small>takes-(.)", html) == ["3", "4"] and "2 slowest of 4" in html


def test_a_notebook_keeps_its_styles_and_matplotlib_its_settings():
    plain = small_plan()._repr_html_()
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        before = dict(matplotlib.rcParams.copy())
        assert small_plan()._repr_html_() == plain
        assert dict(matplotlib.rcParams.copy()) == before
    tags = Page(plain).tags
    assert tags[0] == ("div", {"class": "tgt-report"})
    assert not any(tag in ("body", "meta") or "id" in attrs for tag, attrs in tags)
    (css,) = re.findall(r"<style>\s*/\*.*?\*/(.*?)</style>", plain, re.DOTALL)
    selectors = ",".join(re.findall(r"([^{}]+)\{", css)).split(",")
    assert len(selectors) > 10 and all(s.split()[0] == ".tgt-report" for s in selectors)


def test_a_failure_to_draw_only_warns(tmp_path, monkeypatch):
    leave_page(small_plan(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
    monkeypatch.setattr(plots, "layer_times", lambda *_: 1 / 0)
    with pytest.warns(TunerWarning, match="division by zero.*other results are saved"):
        leave_page(small_plan(), tmp_path)
    assert not list(tmp_path.iterdir())  # the old page was of another plan


def test_the_command_makes_the_same_page_with_no_tvm_or_pyplot(tmp_path):
    plan = small_plan(notes=["half a pair: \ud800"])
    plan.save(tmp_path / "plan.json")
    script = (
        "import sys; sys.modules['tvm'] = sys.modules['matplotlib.pyplot'] = None\n"
        "from tvm_graph_tuner_ext.cli import main; main()"
    )
    subprocess.run([sys.executable, "-c", script, "report", tmp_path / "plan.json"], check=True)
    report(tmp_path, tmp_path / "new" / "page.html")
    for name in ("report.html", "new/page.html"):
        assert (tmp_path / name).read_text(encoding="utf-8") == page_of(plan)


def test_the_command_refuses_in_one_line(tmp_path):
    path = tmp_path / "plan.json"
    for source, said in [(path, "cannot read the plan"), (tmp_path, "holds no plan.json")]:
        with pytest.raises(TunerError, match=said):
            report(source)
    small_plan().save(path)
    for output, said in [(path, "no place for a page"), (path / "page.html", "cannot write")]:
        with pytest.raises(TunerError, match=said):
            report(tmp_path, output)


def test_a_profile_has_a_page_that_its_readers_ignore(tmp_path):
    model = CostModel(made_up_samples(30))
    model.save(tmp_path)
    report(tmp_path)
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert f"{model.error.median:.1%}" in page.text and str(model.setup) in page.text
    assert len(page.plots()) == 3 and "<!-- predicted -->" in page.plots()[0]
    assert CostModel.load(tmp_path).samples == model.samples


def test_one_timing_of_unknown_origin_has_a_page():
    page = Page(CostModel.fit(some_transforms(1), [1e-5])._repr_html_())
    assert "Error unknown" in page.text and len(page.plots()) == 2


@pytest.mark.skipif(not browser.CHROMIUM, reason="chromium is not on PATH; run .ci/browser")
def test_in_a_browser_names_stay_text_and_nothing_is_fetched(tmp_path):
    layers = [conv(name=HOSTILE, chosen=kernel(source=HOSTILE)), op(HOSTILE, 0)]
    plan = plan_of(layers, [move("NCHW", A, None, 0, source=HOSTILE)], notes=[HOSTILE])
    plan = replace(plan, target=HOSTILE, method=HOSTILE, timing=Timing(HOSTILE, 2.0, 1.0))
    # The notebook's form, since it has no security policy to hide a fault behind.
    # The control image shows that the log catches what a page asks for.
    head = '<meta charset="utf-8"><link rel="icon" href="data:,"><img src="control.png">'
    (tmp_path / "page.html").write_text(head + plan._repr_html_(), encoding="utf-8")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    log = tmp_path / "net.json"
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        origin = f"http://127.0.0.1:{server.server_port}"
        try:
            done = browser.open_page(f"{origin}/page.html", "--dump-dom", f"--log-net-log={log}")
        finally:
            server.shutdown()
    page = Page(done.stdout)
    assert page.text.count(HOSTILE) >= 8 and "2.00×" in page.text
    assert not any(tag == "script" or attrs.get("id") == "planted" for tag, attrs in page.tags)
    assert [link for link in page.links() if not link.startswith("data:")] == ["control.png"]
    events = [event.get("params", {}) for event in json.loads(log.read_text())["events"]]
    asked = {event["url"] for event in events if event.get("initiator") == origin}
    assert asked == {f"{origin}/control.png"}
