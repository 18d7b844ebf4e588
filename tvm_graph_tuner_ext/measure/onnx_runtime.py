"""ONNX Runtime's sessions, for a process that is started for them."""

import os
import re
from typing import Any


def open_session(
    model: bytes, folder: str, threads: int, optimised: bool, profile: str = ""
) -> tuple[str, Any]:
    """The runtime's name, and a session. `folder` holds the model's external data.

    With a `profile`, it lists the nodes that it runs in a file whose path begins so.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if profile:
        options.enable_profiling = True
        options.profile_file_prefix = profile
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    providers = ["CPUExecutionProvider"]
    try:
        session = onnxruntime.InferenceSession(model, options, providers)
    except Exception as error:
        if not (newest := re.search(r"max supported IR version: (\d+)", str(error))):
            raise
        import onnx

        older = onnx.load_from_string(model)
        older.ir_version = int(newest[1])  # anything that it then lacks is refused by name
        session = onnxruntime.InferenceSession(older.SerializeToString(), options, providers)
    return f"ONNX Runtime {onnxruntime.__version__}", session
