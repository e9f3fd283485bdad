"""What every section of a settings file has in common."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """A misspelt name is an error, and not a setting that silently does nothing."""

    model_config = ConfigDict(extra="forbid", frozen=True)
