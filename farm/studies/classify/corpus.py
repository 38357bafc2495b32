"""A study's files as labelled, split prompts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from farm.data.groups import SPLIT_NAMES, GroupMember, assign_splits
from farm.data.labels import normalise_name, parse_labels
from farm.data.positions import visible_text
from farm.data.prompt_format import REMEDY, SYSTEM, TOOLS, PromptFormat, build_prompts, columns_for
from farm.data.readers import read_table
from farm.data.table import Record, Table
from farm.errors import FarmError
from farm.prompts import Position, Prompt
from farm.studies.classify.settings import ClassifySettings, FileSettings


@dataclass(frozen=True)
class File:
    settings: FileSettings
    is_test: bool
    table: Table
    form: PromptFormat
    label: str
    prompts: Sequence[Prompt]
    has_own_group: bool

    @classmethod
    def read(cls, given: FileSettings, study: ClassifySettings, spans: Sequence[str]) -> Self:
        settings, is_test = given.within(study), given not in study.files
        form = PromptFormat.of(settings.text, settings.template, settings.messages)
        label = [settings.label] if settings.label else ["label", "labels"]
        needs = [*columns_for(form, spans), label]
        table = read_table(settings.path, needs, REMEDY, settings.sheet, settings.encoding)
        form = form or PromptFormat.detect(table)
        column = table.column(label, REMEDY)
        read = [*form.fields, *((SYSTEM, *TOOLS) if form.kind == "messages" else ())]
        if column in map(table.find, read):
            raise FarmError(f'{table.source}: its label "{column}" is part of its text. Remove it.')
        prompts = list(build_prompts(table, form, spans, settings.dataset))
        return cls(settings, is_test, table, form, column, prompts, bool(given.group))

    def members(self, positions: Sequence[Position]) -> Iterator[GroupMember]:
        groups = self._words(self.settings.group, ["group", "group_id"], "--group")
        splits = self._words("none" if self.is_test else self.settings.split, ["split"], "--split")
        for prompt, group, split in zip(self.prompts, groups, splits, strict=True):
            if split is not None and split not in SPLIT_NAMES:
                raise FarmError(
                    f'{prompt.origin}: split "{split:.60}" is not train, validation or test. '
                    "Fix the row, or ignore the column with --split none."
                )
            # Rows that are alike up to where one is read have the same vector there.
            text = min((visible_text(prompt, position) for position in positions), key=len)
            yield GroupMember(prompt.origin, text, group, SPLIT_NAMES.get(split or ""))

    def _words(self, named: str | None, usual: Sequence[str], flag: str) -> Iterator[str | None]:
        column = None if named == "none" else self.table.find(*([named] if named else usual))
        if named not in (None, "none") and (not self.is_test or self.has_own_group):
            remedy = f"Fix {flag}, or set it to none for this file."
            column = self.table.column([str(named)], remedy)
        for record in self.table.records:
            word = column and normalise_name(record.cells.get(column))
            if word == "":
                raise FarmError(
                    f'{record.origin}: "{column}" is empty. Fill it in, or use {flag} none.'
                )
            yield word


@dataclass(frozen=True)
class Corpus:
    files: Sequence[File]
    prompts: Sequence[Prompt]
    notes: Sequence[str]

    @classmethod
    def read(cls, settings: ClassifySettings, positions: Sequence[Position]) -> Self:
        spans = list(dict.fromkeys(position.span for position in positions if position.span))
        given = *settings.files, *(settings.test_files or ())
        files = [File.read(file, settings, spans) for file in given]
        fitted = [row for file in files if not file.is_test for row in file.members(positions)]
        tested = [row for file in files if file.is_test for row in file.members(positions)]
        placed, labels = assign_splits(fitted, tested), _labels(files)
        prompts, notes = [], []
        for file in files:
            rows = []
            for prompt, record in zip(file.prompts, file.table.records, strict=True):
                (group, split), label = next(placed), next(labels[file.settings.positive])
                extra = record.cells
                rows.append(replace(prompt, group_id=group, split=split, label=label, extra=extra))
            prompts += rows
            notes += [*file.table.notes, *_notes(file, rows)]
        return cls(files, prompts, notes)


def _labels(files: Sequence[File]) -> dict[str | None, Iterator[int]]:
    cells: dict[str | None, list[tuple[Record, str]]] = defaultdict(list)
    for file in files:
        cells[file.settings.positive] += ((record, file.label) for record in file.table.records)
    return {positive: parse_labels(given, positive) for positive, given in cells.items()}


def _notes(file: File, rows: Sequence[Prompt]) -> Iterator[str]:
    name = file.settings.dataset
    if file.is_test and (related := sum(row.split != "test" for row in rows)):
        yield (
            f"{related:,} of {len(rows):,} rows of {name} share a text or a group with training or "
            "validation rows. They are scored, but count in no test metric."
        )
    if (group := file.settings.group) and group != "none" and not file.table.find(group):
        yield f'{name} has no "{group}", so only equal texts relate its rows to training rows.'
    if spaced := sum(row.text[-1].isspace() for row in rows if not row.turns):
        yield f"{spaced:,} texts of {name} end in white space, which is kept as their last token."
    if repeats := len(rows) - len({row.text for row in rows}):
        yield f"{repeats:,} texts of {name} repeat another. All are kept, in the same split."
