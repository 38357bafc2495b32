"""Finds why an engine did not start, in a chain of exceptions or in another process's log."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import ValidationError

from farm.errors import FarmError, first_line
from farm.models.backends.vllm.install import REMEDY

POINTS_TO_LOG = re.compile(r"stack trace|check the logs")
LAST_EXCEPTION = re.compile(r"Traceback \(most recent call last\).*\n  [^\n]*\n(\S[^\n]*)", re.S)


@contextmanager
def explaining_failure(label: str) -> Iterator[str]:
    """Turns any error into one that names its cause. Yields a logging configuration for vLLM."""
    with TemporaryDirectory() as folder:
        config, causes = Path(folder, "logging.json"), Path(folder, "causes")
        causes.touch()
        config.write_text(json.dumps(_logging_config(causes)))
        try:
            yield str(config)
        except Exception as error:  # Its start-up has no error type of its own.
            cause = describe(error)
            if POINTS_TO_LOG.search(cause):
                # When one rank fails, the others fail after it.
                cause = next(filter(None, causes.read_text().splitlines()), cause)
            is_memory = re.search(r"memory|KV cache", cause, re.I)
            remedy = "Raise `gpus`, or use `backend: transformers`." if is_memory else REMEDY
            raise FarmError(f"vLLM does not start with {label} ({cause}). {remedy}") from error


def describe(error: BaseException) -> str:
    """Describes, in one line, an error and the first of the chain that led to it."""
    chain = [error]
    while (earlier := _earlier(chain[-1])) and earlier not in chain:
        chain.append(earlier)
    for link in chain:
        # A subprocess's traceback, quoted in the message.
        if quoted := LAST_EXCEPTION.search(str(link)):
            return first_line(Exception(quoted[1]))
    return ", after ".join(dict.fromkeys(map(_summary, (chain[0], chain[-1]))))


def _earlier(error: BaseException) -> BaseException | None:
    return error.__cause__ if error.__suppress_context__ else error.__context__


def _summary(error: BaseException) -> str:
    if isinstance(error, ValidationError):  # Its first line only counts the errors.
        return first_line(Exception(error.errors()[0]["msg"]))
    return ": ".join(dict.fromkeys([type(error).__name__, first_line(error)]))


class CauseFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        error = record.exc_info and record.exc_info[1]
        return describe(error) if error else ""


def _logging_config(causes: Path) -> dict[str, object]:
    """Makes every process log to stderr, and add a line to `causes` for each exception."""
    to_file = {"class": "logging.FileHandler", "filename": str(causes), "level": "ERROR"}
    to_stderr = {"class": "logging.StreamHandler"}
    handlers = {"stderr": to_stderr, "causes": to_file | {"formatter": "cause"}}
    level = os.environ.get("VLLM_LOGGING_LEVEL", "ERROR").upper()
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"cause": {"()": f"{__name__}.{CauseFormatter.__name__}"}},
        "handlers": handlers,
        "loggers": {"vllm": {"handlers": list(handlers), "level": level, "propagate": False}},
    }
