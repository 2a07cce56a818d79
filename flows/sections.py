"""The interface that every section implements, whether it is a workload or an analysis."""

import operator
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

from pydantic import BaseModel, Field

from flows.records import Frame, Record
from flows.report.measures import Measure
from flows.report.page import Section

MODEL_FILE = "forecast.model"


class Call(Protocol):
    """Calls a step: directly (`operator.call`), through the result cache, or as a Prefect task."""

    def __call__[**Parameters, Value](
        self, step: Callable[Parameters, Value], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Value: ...


@dataclass(frozen=True)
class Context:
    """What a step that trains a model needs besides its inputs.

    Attributes:
        seed: The seed of every random choice.
        saved_model_path: Where the previous run may have left the section's `model_file_name`.
        call: Calls nested steps.
    """

    seed: int = 0
    saved_model_path: Path | None = None
    call: Call = operator.call


class SectionResult(Record):
    """What a section computed. A subclass narrows `metrics`, and adds the data that its report and exports need.

    Attributes:
        metrics: The section's entries in summary.json.
        tables: The CSV files, by name.
        model: The content of its `model_file_name`, if the section trains a model.
        notes: What the readers and models assumed, repaired or dropped.
        warnings: What the readers found doubtful.
        computed_at_s: When the result was computed, in seconds since 1970.
    """

    metrics: Record
    tables: dict[str, Frame]
    model: bytes | None = None
    notes: list[str] = []
    warnings: list[str] = []
    computed_at_s: float = Field(default_factory=time.time)


class SectionType[Config: BaseModel, Traces: Record, Inputs, Result: SectionResult](ABC):
    """A table of the site file, or a command that takes the same keys. Instances hold no state.

    Attributes:
        config_type: The model of its keys.
        title: Its heading in a sweep's report.
        output_files: Every file that it may write, so that a name clash is found before the work.
        measures: The keys of its summary that a sweep compares. The first ranks the scenarios, lowest first.
        flow_name: The flow in `flows` that runs it alone, which `joulery serve` deploys.
        model_file_name: The file of its trained model: the only one that a run takes over from the previous run.
    """

    config_type: type[Config]
    title: ClassVar[str]
    output_files: ClassVar[Sequence[str]]
    measures: ClassVar[Mapping[str, Measure]] = {}
    flow_name: ClassVar[str | None] = None
    model_file_name: ClassVar[str] = MODEL_FILE

    @abstractmethod
    def read_traces(self, config: Config) -> Traces:
        """Parse the large input files. The return value is cached on their content and `config`.

        Raises:
            InputError: If a file is invalid.
        """

    @abstractmethod
    def load_inputs(self, config: Config, traces: Traces) -> Inputs:
        """Build the problem and finish validating it. This runs in every run, so it does no long work.

        Raises:
            InputError: If the settings and the traces are inconsistent.
        """

    @abstractmethod
    def build_section(self, result: Result) -> Section:
        """Build the report's section, including the notes and warnings of `result`."""
