"""What `tune` and `build` print at the end."""

import json
from pathlib import Path
from typing import Any

_FIELDS = (
    "untuned",
    "fallback",
    "timing",
    "check",
    "usual",
    "search",
    "spent",
    "notes",
    "cost",
    "is_estimate",
    "optimal",
)


def print_result(plan: Any, folder: Path, as_json: bool) -> None:
    import msgspec

    from ..pipeline.folders import FILES
    from ..report.text import summary

    files = [name for name in FILES if (folder / name).exists()]
    if not as_json:
        print(f"{summary(plan)}\nwrote {', '.join(files[:-1])} and {files[-1]} to {folder}")
        return
    result = {"output": str(folder), "files": files}
    result |= {"target": str(plan.target_here()), "threads": plan.cpu.threads}
    for name in _FIELDS:
        result[name] = msgspec.to_builtins(getattr(plan, name))
    print(json.dumps(result))
