"""Running a tutorial on a small budget."""

import os
import shutil
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "tutorials"


def execute(name, folder, budget=2):
    """The notebook with its outputs, run in `folder` by this Python, over Unix sockets."""
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    shutil.copy(FOLDER / "run_model.c", folder)
    with tempfile.TemporaryDirectory() as scratch:  # a socket's path must be short
        specs = KernelSpecManager(kernel_dirs=[])  # none of the user's, which run other Pythons
        manager = AsyncKernelManager(transport="ipc", ip=f"{scratch}/k", kernel_spec_manager=specs)
        env = os.environ | {"TUTORIAL_BUDGET": str(budget), "IPYTHONDIR": scratch}
        env.pop("MPLBACKEND", None)
        client = NotebookClient(notebook, km=manager, timeout=600, startup_timeout=120)
        return client.execute(cwd=str(folder), env=env, cleanup_kc=True)


def shown_by(name, folder):
    """What the notebook prints. It must also show a plot and a report."""
    outputs = [output for cell in execute(name, folder).cells for output in cell.get("outputs", ())]
    data = [output.get("data", {}) for output in outputs]
    assert any("image/png" in item for item in data), "no plot"
    assert any("tgt-report" in item.get("text/html", "") for item in data), "no report"
    printed = "".join(output.get("text", "") for output in outputs)
    return "\n".join([printed, *(item.get("text/plain", "") for item in data)])
