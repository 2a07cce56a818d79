"""What a flow run leaves in Prefect's UI: a progress bar, the headline table, and a digest of each section."""

import logging
import re
from contextlib import suppress
from typing import cast
from uuid import UUID

import httpx
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)

from flows.outputs.run import Run
from flows.report.digest import build_headline_rows, render_markdown


class ProgressArtifactHandler(logging.Handler):
    """Shows the records of `progress.run_logger` as a progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self._artifact_id = cast(UUID, create_progress_artifact(0.0, key="progress", description="Progress"))

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(httpx.HTTPError):  # a lost update must not fail the run
            update_progress_artifact(self._artifact_id, 100.0 * vars(record)["fraction"])


def publish_artifacts(run: Run) -> None:
    """Publish the report of `run`. Keys and descriptions hold no user's text, because the UI renders Markdown."""
    if rows := build_headline_rows(run.sections):
        create_table_artifact(rows, key="headline", description="Headline figures")
    for section in run.sections:
        key = "-".join(re.findall("[a-z0-9]+", section.title.lower()))
        create_markdown_artifact(render_markdown(section), key=key)
