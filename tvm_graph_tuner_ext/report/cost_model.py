"""The CostModel that users hold, which a notebook can show."""

from ..cost import model
from . import page_of


class CostModel(model.CostModel):
    __doc__ = model.CostModel.__doc__

    def _repr_html_(self) -> str:
        return page_of(self, whole_page=False)
