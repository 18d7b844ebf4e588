from tests.support.notebooks import shown_by


def test_onnx_to_library(tmp_path):
    text = shown_by("4_onnx_to_library", tmp_path)
    assert "model.so plan.json report.html" in text and "largest difference" in text
