"""The layouts in which tasks are published: which files and rows are which split, and what their cells become."""

import csv
import json
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import labelled, labels, only, read_jsonl, rows, run

import finetune
from support.cli import UserError

TAGGED = [("Ann\nran", ["B-PER", "O"]), ("to\nNew\nYork", ["O", "B-LOC", "I-LOC"]), ("Go\nhome", ["O", "O"])]
CONLL = "\n".join("".join(f"{w}\t{t}\n" for w, t in zip(s.split(), tags, strict=True)) for s, tags in TAGGED)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def workbook(path, **sheets):
    """The least that an .xlsx has."""
    main = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    relations = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"

    def cell(value):
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>' if isinstance(value, str) else f"<c><v>{value}</v></c>"

    def linked(kind, targets):
        links = "".join(f'<Relationship Id="{id}" Type="{relations}/{kind}" Target="{to}"/>' for id, to in targets)
        return f"<Relationships>{links}</Relationships>"

    with zipfile.ZipFile(path, "w") as book:
        listed = "".join(f'<sheet name="{name}" sheetId="{n}" r:id="{name}"/>' for n, name in enumerate(sheets, 1))
        book.writestr("_rels/.rels", linked("officeDocument", [("book", "xl/workbook.xml")]))
        book.writestr("xl/workbook.xml", f'<workbook xmlns:r="{relations}"><sheets>{listed}</sheets></workbook>')
        book.writestr("xl/_rels/workbook.xml.rels", linked("worksheet", [(n, f"worksheets/{n}.xml") for n in sheets]))
        for name, table in sheets.items():
            body = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in table)
            book.writestr(
                f"xl/worksheets/{name}.xml", f'<worksheet xmlns="{main}"><sheetData>{body}</sheetData></worksheet>'
            )


# Splits.


@pytest.mark.parametrize(
    ("names", "unused"),
    [
        ("train.tsv devel.tsv test.tsv", "train_dev.tsv README.md"),
        ("eng.train eng.testa eng.testb", "eng.raw"),
        ("train.char.bmes dev.char.bmes test.char.bmes", "train.py"),
        ("Training.TXT Validation.txt Testing.txt", ""),
        ("wnut17train.conll emerging.dev.conll emerging.test.conll", "emerging.test.annotated"),
        ("train_set.iob val_set.iob test_set.iob", ""),
        ("train.txt eval.txt test.txt", "test_labels.txt"),
        ("train.txt dev.txt test.txt", "eval.txt train.xlsx"),
        ("train/a.conll dev/a.conll test/a.conll", ""),
    ],
)
def test_split_files_go_by_their_usual_names_and_the_rest_are_named(read, capsys, names, unused):
    write({f"task/{name}": CONLL for name in f"{names} {unused}".split()})
    job = read(data="task")
    found = [job.paths[split][0].relative_to("task").as_posix() for split in ("train", "dev", "test")]
    assert found == names.split() and rows(job, "test") == TAGGED
    notes = capsys.readouterr().err
    assert all(name in notes for name in unused.split()) and ("not used" in notes) == bool(unused)


@pytest.mark.parametrize(
    ("name", "spellings", "flags"),
    [
        ("split", ["train", "dev", "test"], ""),
        ("Set", ["TRAIN", " Validation", "Testing"], ""),
        ("part", ["Training set", "dev_set", "test data"], ""),
        ("part", ["training", "val", "test"], "--split-column part"),
    ],
)
def test_a_column_may_name_the_split(read, name, spellings, flags):
    train, dev, test = spellings
    Path("all.csv").write_text(f"{name},text,label\n{test},a,x\n{train},b,x\n,,\n{dev},c,y\n{train},d,y\n{test},e,\n")
    job = read(data="all.csv", flags=flags)
    found = {split: [(one.id, one.text) for one in examples] for split, examples in job.examples.items()}
    assert found == {"train": [("1", "b"), ("4", "d")], "dev": [("3", "c")], "test": [("0", "a"), ("5", "e")]}


def test_test_rows_are_never_trained_on_and_are_the_ones_predicted(tune):
    lines = [f"row {n},{'xy'[n % 2]},{'test' if n % 5 == 0 else 'train'}\n" for n in range(50)]
    Path("all.csv").write_text("text,label,split\n" + "".join(lines))
    result = tune("--task custom --data all.csv --predictions new.jsonl --save-best")["tasks"]["custom"]
    assert (result["train_rows"], result["dev_rows"]) == (36, 4) and "test_accuracy" in result["runs"][0]["scores"]
    assert [row["text"] for row in read_jsonl("new.jsonl")] == [f"row {n}" for n in range(0, 50, 5)]

    model = only("out/*/*/*/best.pt")
    assert tune("--task custom --data all.csv --eval-only --ckpt", model)["tasks"]["custom"]["dev_rows"] == 50
    scored = tune("--task custom --data all.csv --eval-only --split-column split --ckpt", model)["tasks"]["custom"]
    assert scored["mean"] == result["runs"][0]["scores"]["test_accuracy"] and scored["dev_rows"] == 10


@pytest.mark.parametrize("name", ["split", "is_valid", "splitset_label"])
def test_a_split_column_that_cannot_be_read_is_pointed_out(read, capsys, name):
    read(f"text,label,{name}\na,x,0\nb,y,1\n")
    assert f"{name!r} does not say train, dev or test" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("test", "expected"), [("e;x\nf, g;y\n", [("e", "x"), ("f, g", "y")]), ("e, f\n", [("e, f", None)])]
)
def test_a_test_file_with_no_header_has_its_labels_where_train_has_them(read, test, expected):
    Path("test.txt").write_text(test)
    assert rows(read("a;x\nb;y\nc;x\n", "--text-column 1 --label-column 2", "train.txt"), "test") == expected


def test_a_class_called_train_is_no_split(read):
    assert labels(read(labelled("train", "train", "test"))) == ["train", "train", "test"]
    write({f"task/{name}/{number}.txt": f"{name} {number}" for name in ("train", "bus") for number in range(10)})
    assert read(data="task").task.classes == ("bus", "train")


# Classes and labels.


@pytest.mark.parametrize("splits", [[""], ["train", "test"]])
def test_a_folder_for_each_class(read, capsys, splits):
    for split in splits:
        write({f"task/{split}/{name}/{n}": f"{split} {name}\n{n}" for name in ("neg", "pos") for n in range(10, 20)})
    root = Path("task", splits[0])
    write({root / "urls.txt": "a", root / "pos/.DS_Store": "a", root / "pos/a.db": "\0", root / "unsup/1.txt": "a"})
    with pytest.raises(UserError, match="--missing-label unsup. .* --kind class"):
        read(data="task")
    job = read(data="task", flags="--missing-label unsup")
    everything = sorted(rows(job) + rows(job, "dev"))
    assert everything == [(f"{splits[0]} {name}\n{n}".strip(), name) for name in ("neg", "pos") for n in range(10, 20)]
    assert len(job.examples.get("test", [])) == 20 * (len(splits) - 1)
    notes = capsys.readouterr().err
    assert "urls.txt" in notes and "a.db" in notes and job.left_out["with no label"] == 1


@pytest.mark.parametrize("folders", ["a/ham a/spam b/ham b/spam", "ham/train spam/train", "ham-train ham-test"])
def test_folders_that_may_be_no_classes_need_a_flag(read, folders):
    write({f"task/{folder}/{number}.txt": f"{folder} {number}" for folder in folders.split() for number in range(10)})
    with pytest.raises(UserError, match="add --kind class"):
        read(data="task")
    assert set(read(data="task", flags="--kind class").task.classes) == {one.split("/")[0] for one in folders.split()}


@pytest.mark.parametrize("inner", ["texts", "set/train", None])
def test_a_folder_that_only_wraps_the_task_is_looked_into(read, inner):
    files = {f"task/{inner}/{name}/{number}.txt": f"{name} {number}" for name in "ab" for number in range(10)}
    write({"task/README.md": "About"} | (files if inner else {"task/data/train.tsv": labelled(*"ab" * 10)}))
    assert read(data="task").task.classes == ("a", "b")


@pytest.mark.parametrize(
    ("cells", "last"),
    [("a,b,a#b", ["a", "b"]), ("a,b,b a", ["b", "a"]), ("a,C#,b a", ["b a"]), ("a,b,a b|a", ["a b", "a"])],
)
def test_a_space_or_a_hash_divides_only_labels_that_also_stand_alone(read, cells, last):
    assert labels(read(labelled(*cells.split(",")), "--kind labels"))[-1] == last


def test_a_folders_predictions_name_each_file(tune):
    write({f"task/{name}/{number}.txt": f"{name} {number}" for name in ("cat", "dog") for number in range(10)})
    tune("--task custom --data task --predictions new.jsonl")
    found = read_jsonl("new.jsonl")
    assert len(found) == 2 and all(Path("task", row["file"]).read_text() == row["text"] for row in found)


@pytest.mark.parametrize("files", [["en/train.csv", "de/train.csv"], ["train/1.txt", "test/1.txt"], ["all.csv"]])
def test_other_folders_are_not_taken_for_classes(read, files):
    write({f"task/{name}": labelled("a", "b") for name in files})
    with pytest.raises(UserError, match="task has no train file"):
        read(data="task")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("__label__a One, two\n\n__label__b\tThree\n", [("One, two", "a"), ("Three", "b")]),
        ("One __label__a\nTwo __label__b\n", [("One", "a"), ("Two", "b")]),
        ("__label__a One\n__label__b __label__a Two\n", [("One", ["a"]), ("Two", ["b", "a"])]),
    ],
)
def test_fasttexts_lines(read, content, expected):
    assert rows(read(content, name="cooking.train")) == expected


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("text,late,rude\na,1,1\nb,0,1\nc,0,0\nd,,\n", "--kind labels --label-column late rude"),
        (
            "Rude;Text;Late\n1.0;a;1.0\n1;b;0\n0;c;0\n-1;d;-1\n",
            "--label-column late --label-column rude --missing-label -1",
        ),
        (
            "text\tlate\trude\na\tTRUE\tyes\nb\tFALSE\tYes\nc\tfalse\tno\nd\tNA\tNA\n",
            "--label-column late rude --missing-label NA",
        ),
    ],
)
def test_a_column_for_each_label(read, content, flags):
    job = read(content, flags)
    assert labels(job) == [["late", "rude"], ["rude"], [], None] and job.task.metrics[0] == "micro_f1"


def test_a_model_of_label_columns_finds_them_again_or_does_without(tune):
    Path("all.csv").write_text("text,late,rude\n" + "".join(f"row {n},{n % 2},{n % 3 // 2}\n" for n in range(20)))
    Path("new.csv").write_text("text\nrow 99\n")
    tune("--task custom --data all.csv --label-column late rude --save-best")
    flags = ["--task custom --eval-only --ckpt", only("out/*/*/*/best.pt"), "--data"]
    assert tune(*flags, "all.csv")["tasks"]["custom"]["dev_rows"] == 20
    run(finetune.main, *flags, "new.csv --predictions new.jsonl")
    assert set(read_jsonl("new.jsonl")[0]["prediction"]) <= {"late", "rude"}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["(1, 0, 1)", "(0, 1, 0)"], [["0", "2"], ["1"]]),
        (["[1. 0. 1.]", "[0. 1. 0.]"], [["0", "2"], ["1"]]),
        (["('a', 'b')", "('b',)", "()"], [["a", "b"], ["b"], []]),
        (["{'a', 'b'}", "{'b'}", "set()"], [["a", "b"], ["b"], []]),
        (['c("a", "b")', 'c("b")'], [["a", "b"], ["b"]]),
    ],
)
def test_a_tuple_or_a_set_is_a_list_and_needs_no_flag(read, cells, expected):
    assert labels(read(labelled(*cells), name="train.tsv")) == expected


@pytest.mark.parametrize("cells", [["[True, False, True]", "[False, True, False]"], ["{0, 2}", "{1}"]])
def test_lists_of_bare_words(read, cells):
    assert labels(read(labelled(*cells), "--kind labels", "train.tsv")) == [["0", "2"], ["1"]]


def test_names_with_brackets_stay_names(read):
    cells = ["(none)", "[removed]", "(0, 10]", "sci-fi (old)", "(1)", "(don't know)"]
    assert labels(read(labelled(*cells), "--kind class", "train.tsv")) == cells
    job = read(labelled("sci-fi (old)|war", "(none)"), "--kind labels", "train.tsv")
    assert labels(job) == [["sci-fi (old)", "war"], ["(none)"]]


def test_among_several_labels_na_and_empty_cells_mean_what_the_flag_says(read, capsys):
    content = labelled("a|b", "NA", "", "b", "[]")
    with pytest.raises(UserError, match="line 3: 'NA' may be a label.* --missing-label NA.* with no value"):
        read(content, "--kind labels")
    assert labels(read(content, "--kind labels --missing-label NA")) == [["a", "b"], None, [], ["b"], []]
    assert "line 4: 1 of 5 label cells are empty, which says that no label applies" in capsys.readouterr().err
    assert labels(read(content, "--kind labels --missing-label")) == [["a", "b"], ["NA"], [], ["b"], []]
    assert labels(read(content, "--kind labels --missing-label=")) == [["a", "b"], ["NA"], None, ["b"], []]
    assert labels(read(labelled("EU|NA", "NA"), "--kind labels")) == [["EU", "NA"], ["NA"]]


def test_a_workbook_gives_what_its_csv_gives(read, capsys):
    table = [["Reviews of 2020"], ["id", "Text", "label"], [1, "Café", 1], [2, 1984, 0], [3, "so so", 1]]
    for split in ("train", "dev"):
        workbook(f"{split}.xlsx", Notes=[["made up"]], Data=table)
    from_workbook = read().examples
    assert "not used: the sheet 'Notes' of train.xlsx" in capsys.readouterr().err
    assert from_workbook == read("text,label\nCafé,1\n1984,0\nso so,1\n").examples


def test_workbooks_that_cannot_be_read_say_why(read, monkeypatch):
    workbook("a.xlsx", May=[["text", "label"], ["a", "x"]], June=[["text", "label"], ["b", "y"]])
    with pytest.raises(UserError, match="has the sheets May, June: save each"):
        read(data="a.xlsx")
    with pytest.raises(UserError, match="no column 'body'; its columns are text, label"):
        read(data="a.xlsx", flags="--text-column body")
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(UserError, match="save it as CSV, or pip install python-calamine"):
        read(data="a.xlsx")


# Tags.

BY_WORD = "1,Ann,B-PER\n1,ran,O\n2,to,O\n2,New,B-LOC\n2,York,I-LOC\n1,Go,O\n1,home,O\n"


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("train.csv", "sentence_id,words,labels\n" + BY_WORD, ""),
        ("train.txt", "sent_id\ttoken\tner\n" + BY_WORD.replace(",", "\t"), ""),
        ("train.csv", "nr,w,t\n" + BY_WORD, "--group-column nr --text-column w --label-column t"),
        ("train.tsv", BY_WORD.replace(",", "\t"), "--group-column 1 --text-column 2 --label-column 3"),
        (
            "train.csv",
            "Sentence #,Word,Tag\nS 1,Ann,B-PER\n,ran,O\nS 2,to,O\n,New,B-LOC\n,York,I-LOC\nS 3,Go,O\n,home,O",
            "",
        ),
        (
            "train.tsv",
            "".join('"' + line.replace("\t", '"\t"') + '"\n' if line else "\n" for line in CONLL.split("\n")),
            "",
        ),
        ("train.txt", "-DOCSTART- O\n\n" + CONLL.replace("\t", " "), ""),
    ],
)
def test_a_word_a_row(read, name, content, flags):
    job = read(content, flags, name)
    assert rows(job) == rows(job, "dev") == TAGGED and job.task.metrics[0] == "entity_f1"


def test_a_word_a_row_comes_back_a_word_a_row(tune):
    write({f"task/{split}.csv": "sentence_id,words,labels\n" + BY_WORD for split in ("train", "dev")})
    tune("--task custom --data task --predictions new.csv")
    _, *found = csv.reader(Path("new.csv").read_text().splitlines())
    assert "".join(",".join(row[1:4]) + "\n" for row in found) == BY_WORD and all(len(row) == 6 for row in found)


@pytest.mark.parametrize("tags", ["B-X M-X E-X O S-X", "B M E S S", "B-NP I-NP B-VP B-NP I-NP", "B-X M-X E-X O W-X"])
def test_the_relatives_of_bio_are_scored_as_entities(read, tags):
    assert read("".join(f"a {tag}\n" for tag in tags.split()), name="train.conll").task.metrics[0] == "entity_f1"


NUMBERED = "".join(json.dumps({"tokens": ["a", "b", "c"], "ner_tags": [0, 0, tag]}) + "\n" for tag in (1, 2))
HUBS_INFO = json.dumps({"features": {"ner_tags": {"feature": {"names": ["O", "B-X", "B-Y"]}}}})


@pytest.mark.parametrize("beside", [{"dataset_info.json": HUBS_INFO}, {"labels.txt": "O\r\nB-X\r\nB-Y\r\n"}])
def test_numbered_tags_get_their_names_from_a_file_beside_them(read, capsys, beside):
    write(beside)
    job = read(NUMBERED, name="train.jsonl")
    assert labels(job) == [["O", "O", "B-X"], ["O", "O", "B-Y"]] and job.task.metrics[0] == "entity_f1"
    assert not capsys.readouterr().err


def test_a_test_file_may_start_with_the_word_word(read):
    write({"test.conll": "Word\tO\nup\tO\n"})
    assert rows(read(CONLL, name="train.conll"), "test") == [("Word\nup", ["O", "O"])]
