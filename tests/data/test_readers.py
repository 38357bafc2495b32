"""One table, as people really save it, reads the same; a broken one names its row."""

import csv
import gzip
import io
import json
import tracemalloc
from itertools import repeat

import polars as pl
import pyarrow as pa
import pytest
import xlsxwriter

from farm import FarmError
from farm.data import files, text_file
from farm.data.input_file import InputFile
from farm.data.readers import read_file, read_table
from farm.prompt_table import PromptTable
from tests.helpers import hub_snapshot, prompt

ROWS = [
    ["Zürich is in Europe, they say.", "1"],
    ['"Jaws" is a film; it’s long', "0"],
    ["'Tis true", "1"],
    ["the boys'", "0"],
    ['It is 6" tall', "1"],
    ["Two lines,\nand a\ttab | bar", "0"],
    *([text, "1"] for text in ("1.10", "0x1F", "1/2/2020", "007", "NA", "null", "#1", " spaced ")),
]
HEADER = ["text", "label"]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def read(path, **options):
    table = read_table(path, [["text"], ["label"]], "Fix it.", **options)
    text, label = table.find("text"), table.find("label")
    return [[record.cells[text], str(record.cells[label])] for record in table.records]


def delimited(rows=(HEADER, *ROWS), **dialect):
    csv.writer(buffer := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return buffer.getvalue()


TEXTS = {
    "plain.csv": delimited(),
    "semicolons.csv": delimited(delimiter=";"),
    "bars.txt": delimited(delimiter="|"),
    "tabs.tsv": delimited(delimiter="\t"),
    "tabs.csv": delimited(delimiter="\t"),
    "quoted.csv": delimited(quoting=csv.QUOTE_ALL),
    "windows.csv": delimited().replace("\n", "\r\n"),
    "old-mac.csv": delimited().replace("\n", "\r"),
    "mixed-ends.csv": delimited().replace("1\n", "1\r\n"),
    "no-last-newline.csv": delimited().rstrip("\n"),
    "title.csv": 'My 6" "data,\n\n' + delimited(),
    "numpy.csv": "# " + delimited(),
    "hint.csv": "sep=;\n" + delimited(delimiter=";"),
    "empty-rows.csv": delimited([HEADER, [], *ROWS[:3], ["", ""], [" "], *ROWS[3:], ["", ""]]),
    "empty-columns.csv": delimited([["", *row, "", ""] for row in (HEADER, *ROWS)]),
    "index.csv": delimited([["", *HEADER], *([n, *row] for n, row in enumerate(ROWS))]),
    "CASE.CSV": delimited([["LABEL", "Text"], *(row[::-1] for row in ROWS)]),
    "lines.jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in RECORDS),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS, indent=2),
    "columns.json": json.dumps({name: [row[name] for row in RECORDS] for name in HEADER}),
    "pandas.json": json.dumps({k: {n: row[k] for n, row in enumerate(RECORDS)} for k in HEADER}),
    "commas-in-name.csv": delimited([[*HEADER, "a, b"], *([*row, ""] for row in ROWS)]),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", TEXTS)
def test_each_text_format_and_encoding_reads_the_same(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(TEXTS[name].encode(encoding))
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize("suffix", [".gz", ".zst"])
@pytest.mark.parametrize("name", ["plain.csv", "lines.jsonl"])
def test_a_compressed_file_reads_the_same(tmp_path, name, suffix):
    with pa.output_stream(tmp_path / (name + suffix)) as file:
        file.write(TEXTS[name].encode())
    assert read(tmp_path / (name + suffix)) == ROWS


def test_a_compressed_file_that_is_cut_short_or_huge_is_refused(tmp_path, monkeypatch):
    path, data = tmp_path / "t.csv.gz", gzip.compress(("text,label\n" + "a,1\n" * 9999).encode())
    path.write_bytes(data[:-20])
    with pytest.raises(FarmError, match=r"t\.csv\.gz does not read"):
        read(path)
    path.write_bytes(gzip.compress(b"text,label\n" + b"a" * 20_000))
    monkeypatch.setattr(text_file, "PARSED_BYTES", 10_000)
    with pytest.raises(FarmError, match="holds over"):
        read(path)


def test_a_folder_and_a_glob_are_their_files_in_order(tmp_path):
    (tmp_path / "a.csv").write_text(delimited([HEADER, *ROWS[:5]]))
    pl.DataFrame(RECORDS[5:]).write_parquet(tmp_path / "b.parquet")
    (tmp_path / "README.md").write_text("Read me")
    (tmp_path / ".a.csv").write_text("Not a table")
    assert read(tmp_path) == read(tmp_path / "[ab].*") == ROWS
    with pytest.raises(FarmError, match="there is no such file"):
        read(tmp_path / "*.tsv")


def test_a_dataset_from_save_to_disk_is_read(tmp_path):
    (tmp_path / "train").mkdir()
    for name in ("dataset_dict.json", "train/state.json", "train/dataset_info.json"):
        (tmp_path / name).write_text("{}")
    for name, rows in [
        ("data-00000-of-00002", RECORDS[:5]),
        ("data-00001-of-00002", RECORDS[5:]),
        ("cache-1", RECORDS),
    ]:
        pl.DataFrame(rows).write_ipc_stream(tmp_path / f"train/{name}.arrow")
    assert read(tmp_path / "train") == ROWS
    with pytest.raises(FarmError, match="holds the splits train"):
        read(tmp_path)


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 1, row)
    return path


def test_parquet_and_a_workbook_with_a_title_and_numbers(tmp_path):
    pl.DataFrame(RECORDS).write_parquet(tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet") == ROWS
    rows = [["My data"], [], HEADER, *([text, int(label)] for text, label in ROWS)]
    assert read(workbook(tmp_path / "t.xlsx", notes=[["Read me"]], data=rows)) == ROWS
    both = workbook(tmp_path / "u.xlsx", one=rows[:5], two=rows)
    with pytest.raises(FarmError, match="has data in one, two"):
        read(both)
    assert read(both, sheet="Two") == ROWS


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('text, label\n"a, b", 1\nc, "0"\n', [["a, b", "1"], ["c", "0"]]),
        ('"label", "text"\n1, "a, b"\n', [["a, b", "1"]]),
        ('text\tlabel\n"Jaws" is long\t1\n"a\t0\n', [['"Jaws" is long', "1"], ['"a', "0"]]),
        ('text,label\nx,0\n"Hi, you\nBye",1\n', [["x", "0"], ["Hi, you\nBye", "1"]]),
    ],
)
def test_unusual_layouts_are_read(tmp_path, text, rows):
    (tmp_path / "t.csv").write_text(text)
    assert read(tmp_path / "t.csv") == rows


@pytest.mark.parametrize("title", ["Text\n", "Text\n\n"])
def test_a_title_that_holds_a_columns_name_is_no_header(tmp_path, title):
    (tmp_path / "t.csv").write_text(f"{title}text,label\na,1\n")
    (record,) = read_table(tmp_path / "t.csv", [["text"]], "").records
    assert record.cells == {"text": "a", "label": "1"}


@pytest.mark.parametrize(
    "text", ["Text, and its labels\n\ntext,label\na,1\n", "text,type\n\na,text\nb,code\n"]
)
def test_a_title_that_cannot_be_told_from_a_header_is_refused(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(FarmError, match="line 1 or line 3 could be the header"):
        read_table(tmp_path / "t.csv", [["text"]], "")


@pytest.mark.parametrize("text", ["# votes,text\n1,a\n", "# text,label\n# votes,text\n1,a\n"])
def test_a_hash_is_a_comment_only_where_no_header_is_found_with_it(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    (record,) = read_table(tmp_path / "t.csv", [["text"]], "").records
    assert record.cells == {"# votes": "1", "text": "a"}


def test_a_single_column_keeps_its_commas(tmp_path):
    (tmp_path / "t.csv").write_text('text\nCall, text, or write\nOne, two\n"Three, ""four"""\n')
    records = list(read_table(tmp_path / "t.csv", [["text"]], "").records)
    assert [record.cells["text"] for record in records] == [
        "Call, text, or write",
        "One, two",
        'Three, "four"',
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "text,label\na,1\nb, c,0\n", "row 3: it has 3 fields"),
        ("t.csv", 'text,label\n"a\nb",1\nTotal\n', r"row 3 \(line 4\): it has 1 fields"),
        ("t.csv", 'text,label\na,1\n"b,0\nc,1\n', "row 3: its quotes are unbalanced"),
        ("t.csv", 'text,label\na,1\n"b,0\nc,0\nIt is 6",1\nd,0\n', "row 3: a quote opens here"),
        ("t.csv", 'label,text\n1,a\n0,"b\n1,It is 6"\n0,d\n', "row 3: a quote opens here"),
        ("t.csv", 'text,label\nx,1\ny,0\n"So, on,1\nb,0\n5",0\n', "row 4: a quote opens here"),
        ("t.jsonl", '{"text": "a \\ud83d"}', "row 1: it holds half"),
        ("t.csv", "text,label,Label\na,1,0\n", 'two columns are called "label"'),
        ("t.csv", "text;truth\na;1\n", 'no column "label"; it has text, truth. Fix it.'),
        ("t.tsv", "x1\t0\tA jar.\n", "If its first row is data, add a header"),
        ("t.csv", "", "is empty"),
        ("t.csv", "text,label\n", "has no rows"),
        ("t.jsonl", '{"text": "a"}\n{"text": \n', "row 2: not JSON"),
        ("t.jsonl", '{"text": "a"}\n\n{"text": "a", "text": "b"}', 'row 3: the key "text"'),
        ("t.json", '["a"]', "row 1: it is not an object"),
        ("t.jsonl", '{"a": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32"),
        ("t.json", "[" * 100_000, "nested more than 32"),
        ("t.parquet", "text,label", "does not read as Parquet"),
        ("t.xlsx", "text,label", "does not read as a workbook"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_file_is_named_with_its_row_and_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(FarmError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_windows_1252_that_is_dense_with_accents(tmp_path):
    rows = [["Tänään on hyvä päivä.", "1"], ["Jää on kylmää.", "0"]] * 100
    (tmp_path / "t.csv").write_bytes(delimited([HEADER, *rows]).encode("cp1252"))
    assert read(tmp_path / "t.csv") == rows


def test_another_script_in_a_legacy_encoding_is_refused_and_not_garbled(tmp_path):
    (tmp_path / "t.csv").write_bytes(
        ("text,label\n" + "Москва столица России,1\n" * 20).encode("cp1251")
    )
    with pytest.raises(FarmError, match="Save it as UTF-8"):
        read(tmp_path / "t.csv")


def test_valid_utf_8_is_never_taken_for_windows_1252(tmp_path):
    rows = [[f"The ticket costs €{n}.", "0"] for n in range(200)]
    (tmp_path / "t.csv").write_bytes(delimited([HEADER, *rows]).encode())
    assert read(tmp_path / "t.csv") == rows


def test_a_stray_byte_in_utf_8_is_named_and_garbles_nothing(tmp_path):
    (tmp_path / "t.csv").write_bytes(("text,label\n" + "Zürich,1\n" * 9).encode() + b"caf\xe9,0\n")
    with pytest.raises(FarmError, match="line 11: it is not Unicode"):
        read(tmp_path / "t.csv")


def test_a_stray_byte_long_before_utf_8_and_a_cut_character_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "CHUNK", 64)
    (path := tmp_path / "t.csv").write_bytes(b"text\ncaf\xe9\n" + b"a\n" * 200 + "é\n".encode() * 9)
    with pytest.raises(FarmError, match="line 2: it is not Unicode"):
        read_table(path, [["text"]], "")
    path.write_bytes("text\né é\né é".encode()[:-1])
    records = read_file(InputFile(path), "t", [["text"]], "", lenient=True).records
    assert [bool(record.error) for record in records] == [False, True]


@pytest.mark.parametrize("written", ["utf-16", "utf-16-le"])
def test_utf_16_may_be_named_with_or_without_its_mark(tmp_path, written):
    (tmp_path / "t.csv").write_bytes("text,label\né,1\n".encode(written))
    assert read(tmp_path / "t.csv", encoding="utf-16") == [["é", "1"]]


def test_a_named_encoding_is_used(tmp_path):
    (tmp_path / "t.csv").write_bytes("text,label\nМосква,1\n".encode("cp1251"))
    assert read(tmp_path / "t.csv", encoding="cp1251") == [["Москва", "1"]]
    for name, message in [("ascii", "line 2: it is not ascii"), ("klingon", "is no encoding")]:
        with pytest.raises(FarmError, match=message):
            read(tmp_path / "t.csv", encoding=name)


@pytest.mark.parametrize("chunk", [4, 8, 64])
@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.json", "indented.jsonl"])
def test_a_file_reads_the_same_in_chunks_of_any_size(tmp_path, monkeypatch, name, chunk):
    texts = {"t.csv": delimited(), "t.json": json.dumps(RECORDS, indent=2, ensure_ascii=False)}
    indent = 1 if name == "indented.jsonl" else None
    lines = "\n\n".join(json.dumps(r, indent=indent, ensure_ascii=False) for r in RECORDS)
    (path := tmp_path / name).write_bytes(texts.get(name, lines).replace("\n", "\r\n").encode())
    whole = list(read_table(path, [["text"]], "").records)
    monkeypatch.setattr(text_file, "CHUNK", chunk)
    table = read_table(path, [["text"]], "", encoding="utf-8")
    assert (list(table.records), list(table.read(3)), table.size) == (whole, whole[3:], len(ROWS))


def test_the_encoding_is_judged_where_ascii_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "CHUNK", 256)
    text = "text,label\n" + "plain,0\n" * 200 + "The café is near São Paulo,1\n" * 200
    for encoding in ("cp1252", "utf-8", "utf-16"):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        assert read(tmp_path / "t.csv")[-1] == ["The café is near São Paulo", "1"]
    (tmp_path / "t.csv").write_bytes(text.encode() + b"caf\xe9,1\n")
    with pytest.raises(FarmError, match="line 402: it is not Unicode"):
        read(tmp_path / "t.csv")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_reading_takes_memory_that_does_not_grow_with_the_file(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(text_file, "CHUNK", 2**14)
    frame = pl.DataFrame({"text": [f'{n} says "{"a" * 300}"' for n in range(20_000)], "label": 1})
    writer = {".csv": frame.write_csv, ".jsonl": frame.write_ndjson}.get(
        suffix, frame.write_parquet
    )
    writer(path := tmp_path / f"t{suffix}")
    tracemalloc.start()
    rows = sum(1 for _ in read_table(path, [["text"]], "").records)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (rows, peak < frame.estimated_size() / 4) == (20_000, True)


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("t.csv", b'"open,1\nthree,fields,here\ncaf\xff,1\n'),
        ("t.jsonl", b'{"text": \n[1]\n{"text": "caf\xff"}\n'),
    ],
)
def test_a_lenient_reader_marks_bad_rows_and_loses_no_other(tmp_path, name, bad):
    head, good = (b"text,label\n", "é é,1\n") if name == "t.csv" else (b"", '{"text": "é é"}\n')
    (path := tmp_path / name).write_bytes(head + good.encode() + bad + good.encode() * 2)
    records = list(read_file(InputFile(path), name, [["text"]], "", lenient=True).records)
    assert [record.cells.get("text") for record in records] == ["é é", *[None] * 3, "é é", "é é"]
    assert [bool(record.error) for record in records] == [False, *[True] * 3, False, False]


def test_rows_that_would_fill_the_memory_are_refused(monkeypatch):
    monkeypatch.setattr("farm.prompt_table.MEMORY_SHARE", 1e-5)
    with pytest.raises(FarmError, match="of this machine's memory"):
        PromptTable.of(repeat(prompt("a" * 100)))


def test_a_hub_dataset_by_its_name_or_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (hub_snapshot(tmp_path, "lab/set", "main", "a" * 40, "datasets") / "x.csv").write_text(
        delimited()
    )
    (tmp_path / "datasets--lab--set/refs/refs/convert").mkdir(parents=True)
    converted = hub_snapshot(tmp_path, "lab/set", files.CONVERTED, "b" * 40, "datasets")
    for name, rows in {
        "train/0000": RECORDS[:5],
        "train/0001": RECORDS[5:],
        "test/0000": RECORDS,
    }.items():
        pl.DataFrame(rows).write_parquet(converted / f"default/{name}.parquet", mkdir=True)
    for address in ("", "/x.csv", "@main/*.csv", "@~parquet/default/test/*.parquet"):
        assert read(f"hf://datasets/lab/set{address}") == ROWS
    pl.DataFrame(RECORDS).write_parquet(converted / "other/train/0000.parquet", mkdir=True)
    with pytest.raises(FarmError, match="has the configurations default, other"):
        read("hf://datasets/lab/set")
    with pytest.raises(FarmError, match="The Hub did not supply"):
        read("hf://datasets/lab/absent")
