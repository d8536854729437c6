"""What a task is, before it runs: its kind, its features and the user's hints."""

from gpuflow.tasks.description import Description, describe, redact_inputs
from gpuflow.tasks.features import SharedArguments
from gpuflow.tasks.files import digest_of, stat_files, stored_path, with_file_features
from gpuflow.tasks.graph import check_graph_api
from gpuflow.tasks.hints import task
from gpuflow.tasks.kinds import Kind
from gpuflow.tasks.origins import name_of, noting_origins
from gpuflow.tasks.redaction import redact_argv, redact_row, redact_text
from gpuflow.tasks.secrets import secrets_in
from gpuflow.tasks.summaries import ValueSummary, summarize

__all__ = [
    "Description",
    "Kind",
    "SharedArguments",
    "ValueSummary",
    "check_graph_api",
    "describe",
    "digest_of",
    "name_of",
    "noting_origins",
    "redact_argv",
    "redact_inputs",
    "redact_row",
    "redact_text",
    "secrets_in",
    "stat_files",
    "stored_path",
    "summarize",
    "task",
    "with_file_features",
]
