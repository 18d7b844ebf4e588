"""Plans and profiles for people to read."""

from pathlib import Path
from typing import Any

from ..core.errors import one_line, warn
from ..core.files import write_text

FILE_NAME = "report.html"


def page_of(subject: Any, whole_page: bool = True) -> str:
    """The HTML of a Plan or a CostModel: a page, or a fragment for a notebook."""
    from ..planning.plan import PlanRecord
    from .plan_page import plan_page

    if isinstance(subject, PlanRecord):
        return plan_page(subject, whole_page)
    from .profile_page import profile_page

    return profile_page(subject, whole_page)


def leave_page(subject: Any, folder: Path) -> None:
    """Add the page to a job's saved results. A failure only warns, and leaves no older page."""
    path = folder / FILE_NAME
    try:
        path.unlink(missing_ok=True)
        write_text(path, page_of(subject))
    except Exception as error:  # the results are worth more than their picture
        warn(
            f"{FILE_NAME} was not written ({one_line(error)}); the other results are saved, "
            "and `tvm-graph-tuner report` tries again"
        )
