"""The settings of `perstep view`."""

from pydantic import Field

from perstep.formats.reading import ReadSettings
from perstep.judges.writes import ToolNames
from perstep.settings import TrainSettings


class ViewSettings(ReadSettings):
    """How logs are read, credited and blamed, and how large a page in one file may be."""

    method: str = TrainSettings().method
    state_changing: ToolNames = ()
    max_page_mb: float = Field(50, gt=0, le=400)
