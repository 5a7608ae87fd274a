"""The settings of `perstep view`."""

from pydantic import Field

from perstep.formats.reading import ReadSettings
from perstep.settings import TrainSettings
from perstep.steps import Names


class ViewSettings(ReadSettings):
    """How logs are read, credited and blamed, and how large a page in one file may be."""

    method: str = TrainSettings().method
    state_changing: Names = ()
    max_page_mb: float = Field(50, gt=0, le=400)
