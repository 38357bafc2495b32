"""Work done and time left, on stderr: bars in a terminal, and a line now and then in a log."""

import time
from datetime import timedelta
from typing import Literal

from rich import progress
from rich.console import Console

from farm.errors import printable

Stage = Literal["fine-tune", "extract", "intervene", "probe", "score"]

UNITS: dict[Stage, str] = {
    "fine-tune": "steps",
    "extract": "tokens",
    "intervene": "tokens",
    "probe": "tasks",
    "score": "rows",
}
SECONDS_BETWEEN_LINES = 15


class Progress(progress.Progress):
    def __init__(self) -> None:
        console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        super().__init__(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TextColumn("{task.completed:,.0f} of {task.total:,.0f} {task.fields[unit]}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            disable=not console.is_terminal,
            speed_estimate_period=600,
        )
        self._bars: dict[Stage, progress.Task] = {}
        self._last_line = time.monotonic()
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        self.console.print(printable(message))

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.say(message)

    def expect(self, stage: Stage, amount: int) -> None:
        if not amount:
            return
        if stage not in self._bars:
            self.add_task(stage, total=0, unit=UNITS[stage])
            self._bars[stage] = self.tasks[-1]
        bar = self._bars[stage]
        self.update(bar.id, total=(bar.total or 0) + amount)

    def done(self, stage: Stage, amount: int) -> None:
        if not amount:
            return
        bar = self._bars[stage]
        self.advance(bar.id, amount)
        due = time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES
        if self.disable and (due or bar.finished):
            self._last_line = time.monotonic()
            left = f", {timedelta(seconds=bar.time_remaining)} left" if bar.time_remaining else ""
            self.say(f"{stage}: {bar.completed:,.0f} of {bar.total:,.0f} {UNITS[stage]}{left}")
