"""The interface of a section that draws no power."""

from abc import abstractmethod

from pydantic import BaseModel

from flows.records import Record
from flows.sections import Context, SectionResult, SectionType


class AnalysisType[Config: BaseModel, Traces: Record, Inputs, Result: SectionResult](
    SectionType[Config, Traces, Inputs, Result]
):
    """An analysis: one step from its inputs to its result."""

    @abstractmethod
    def run_analysis(self, inputs: Inputs, context: Context) -> Result:
        """Compute the result, which is cached."""
