"""A study's files as labelled, split prompts."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import PurePath
from typing import Self

import polars as pl

from farm.data.group_columns import straddling_columns
from farm.data.groups import GROUP_COLUMNS, SPLIT_NAMES, GroupMember, Placement, assign_splits
from farm.data.labels import normalise_name, parse_labels
from farm.data.positions import visible_text
from farm.data.prompt_format import REMEDY, SYSTEM, TOOLS, PromptFormat, build_prompts, columns_for
from farm.data.readers import read_table
from farm.data.table import Table, fold_case
from farm.errors import FarmError
from farm.prompt_table import PromptTable
from farm.prompts import Position, Prompt
from farm.settings import first_repeat
from farm.studies.classify.settings import ClassifySettings, FileSettings


@dataclass(frozen=True)
class File:
    settings: FileSettings
    is_test: bool
    table: Table
    form: PromptFormat
    label: str
    prompts: PromptTable
    has_own_group: bool
    straddling: Sequence[str] = ()
    """The columns that look like groups, and whose values its test rows share with training."""
    copied: int = 0
    """The test rows that the user's groups or splits keep from a near-copy in training."""
    on_model: str | None = None
    """If it is a copy of another file's test rows, the model that reads them."""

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
        prompts = PromptTable.of(build_prompts(table, form, spans, settings.dataset))
        return cls(settings, is_test, table, form, column, prompts, bool(given.group))

    def members(
        self, positions: Sequence[Position], labels: Iterator[int]
    ) -> Iterator[GroupMember]:
        of_groups = self._column(self.settings.group, GROUP_COLUMNS, "--group")
        of_splits = self._column(
            "none" if self.is_test else self.settings.split, ["split"], "--split"
        )
        for prompt in self.prompts:
            group, split = _word(prompt, of_groups, "--group"), _word(prompt, of_splits, "--split")
            if split is not None and split not in SPLIT_NAMES:
                raise FarmError(
                    f'{prompt.origin}: split "{split:.60}" is not train, validation or test. '
                    "Fix the row, or ignore the column with --split none."
                )
            # Rows that are alike up to where one is read have the same vector there.
            text = min((visible_text(prompt, position) for position in positions), key=len)
            yield GroupMember(
                prompt.origin, text, group, SPLIT_NAMES.get(split or ""), next(labels)
            )

    def placed(self, places: Sequence[Placement], members: Sequence[GroupMember]) -> PromptTable:
        frame = self.prompts.frame.with_columns(
            group_id=pl.Series([place.group for place in places]),
            split=pl.Series([place.split for place in places]),
            label=pl.Series([member.label for member in members]),
        )
        return PromptTable(frame)

    def tested_on(self, model: str, placed: PromptTable) -> Self:
        name = f"{self.settings.dataset} on {PurePath(model).name}"
        rows = PromptTable(placed.frame.filter(split="test").with_columns(dataset=pl.lit(name)))
        settings = self.settings.model_copy(update={"name": name})
        copy = replace(self, settings=settings, is_test=True, prompts=rows, on_model=model)
        return replace(copy, straddling=(), copied=0)

    def spare_columns(self) -> list[str]:
        """Gives the columns that could be a group, but are neither used nor declined as one."""
        group = self.settings.group
        taken = [self.label, *(GROUP_COLUMNS if group in (None, "none") else [str(group)])]
        if self.form.kind != "template":
            taken += [*self.form.fields, SYSTEM, *TOOLS]
        return [c for c in self.table.columns if fold_case(c) not in map(fold_case, taken)]

    def _column(self, named: str | None, usual: Sequence[str], flag: str) -> str | None:
        column = None if named == "none" else self.table.find(*([named] if named else usual))
        if named not in (None, "none") and (not self.is_test or self.has_own_group):
            remedy = f"Fix {flag}, or set it to none for this file."
            column = self.table.column([str(named)], remedy)
        return column


@dataclass(frozen=True)
class Corpus:
    files: Sequence[File]
    prompts: PromptTable
    notes: Sequence[str]

    @classmethod
    def read(cls, settings: ClassifySettings, positions: Sequence[Position]) -> Self:
        spans = list(dict.fromkeys(position.span for position in positions if position.span))
        given = *settings.files, *(settings.test_files or ())
        files = [File.read(file, settings, spans) for file in given]
        labels, count = _labels(files), len(settings.files)
        members = [[*file.members(positions, labels[file.settings.positive])] for file in files]
        placed = iter(assign_splits([*chain(*members[:count])], [*chain(*members[count:])]))
        places = [list(islice(placed, len(file.prompts))) for file in files]
        rows = [file.placed(places[n], members[n]) for n, file in enumerate(files)]
        prompts, notes = PromptTable.joined(rows), []
        training = PromptTable(prompts.frame.filter(split="train"))
        for n, file in enumerate(files):
            straddling = list(straddling_columns(file.spare_columns(), rows[n], training))
            copied = sum(place.has_copy_in_training for place in places[n])
            files[n] = file = replace(file, straddling=straddling, copied=copied)
            notes += [*file.table.notes, *_notes(file, rows[n]), *_leak_notes(file, places[n])]
        models = settings.on_model or ()
        copies = [f.tested_on(m, own) for m in models for f, own in zip(files, rows, strict=True)]
        files += (copy for copy in copies if len(copy.prompts))
        if name := first_repeat(file.settings.dataset for file in files):
            raise FarmError(f'"{name}" names both a file and rows on another model. Rename it.')
        return cls(files, PromptTable.joined([prompts, *(copy.prompts for copy in copies)]), notes)


def _word(prompt: Prompt, column: str | None, flag: str) -> str | None:
    if (word := column and normalise_name(prompt.extra.get(column))) == "":
        raise FarmError(f'{prompt.origin}: "{column}" is empty. Fill it in, or use {flag} none.')
    return word


def _labels(files: Sequence[File]) -> dict[str | None, Iterator[int]]:
    def cells(positive: str | None) -> Iterator[tuple[str, object]]:
        for file in (file for file in files if file.settings.positive == positive):
            yield from ((prompt.origin, prompt.extra.get(file.label)) for prompt in file.prompts)

    positives = {file.settings.positive for file in files}
    return {positive: parse_labels(partial(cells, positive), positive) for positive in positives}


def _notes(file: File, rows: PromptTable) -> Iterator[str]:
    name = file.settings.dataset
    if file.is_test and (related := (rows.frame["split"] != "test").sum()):
        yield (
            f"{related:,} of {len(rows):,} rows of {name} share a text or a group with training or "
            "validation rows, or nearly copy one. They are scored, but count in no test metric."
        )
    if (group := file.settings.group) and group != "none" and not file.table.find(group):
        yield f'{name} has no "{group}", so only their texts relate its rows to training rows.'
    is_text = file.form.kind != "messages"
    if spaced := is_text and sum(text[-1].isspace() for text in rows.frame["text"]):
        yield f"{spaced:,} texts of {name} end in white space, which is kept as their last token."
    if repeats := len(rows) - rows.frame["text"].n_unique():
        yield f"{repeats:,} texts of {name} repeat another. All are kept, in the same split."


def _leak_notes(file: File, places: Sequence[Placement]) -> Iterator[str]:
    name = file.settings.dataset
    if joined := sum(place.is_joined for place in places):
        yield (
            f"{joined:,} of {len(places):,} rows of {name} are near-copies of other rows, and were "
            "joined to them in groups, which share a split."
        )
    if copied := file.copied:
        yield (
            f"{copied:,} of {sum(place.split == 'test' for place in places):,} test rows of {name} "
            "have a near-copy among the training rows, but your own groups or splits keep them "
            "apart. If such rows are related, test results are too high: give them one group."
        )
    for column in file.straddling:
        yield (
            f'"{column}" in {name} looks like a group, and test rows share its values with '
            f"training rows. If such rows are related, use --group {shlex.quote(column)}."
        )
