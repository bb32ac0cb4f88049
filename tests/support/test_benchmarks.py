"""Reading GLUE's and SQuAD's files."""

import json
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from helpers import refused, run, squad_file

from extras.readers import benchmarks
from extras.readers.splits import leave_out_unlabelled
from finetune import GLUE, TASKS
from support import hub
from support.cli import UserError
from tools import download


def read(task, folder="."):
    paths = benchmarks.find_splits(task, str(folder))
    files = benchmarks.SquadFiles() if task == "squad" else benchmarks.GlueFiles(TASKS[task])
    splits = files.read(paths, encoding=None)
    leave_out_unlabelled(splits, paths)
    return splits


def rows(task, content, name="train.tsv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [tuple(example[1:]) for example in read(task)["train"]]


@pytest.mark.parametrize("task", GLUE)
def test_each_split_of_glues_layout_is_found_with_all_its_rows(glue, task):
    others = ["dev_mismatched", "test_mismatched"] if task == "mnli" else []
    counts = {split: len(examples) for split, examples in read(task, glue).items()}
    assert counts == dict.fromkeys(["train", "dev", "test", *others], 20)


@pytest.mark.parametrize("layout", ["save_to_disk", "parquet"])
def test_the_hubs_layouts_equal_the_tsv(glue, layout):
    import datasets

    expected = read("rte", glue)
    names = datasets.ClassLabel(names=list(TASKS["rte"].classes))
    for split, examples in expected.items():
        rows = [
            {"sentence1": a, "sentence2": b, "label": -1 if label is None else label} for _, a, b, label in examples
        ]
        table = datasets.Dataset.from_list(rows).cast_column("label", names)
        name = split.replace("dev", "validation")
        table.save_to_disk(name) if layout == "save_to_disk" else table.to_parquet(f"{name}-00000-of-00001.parquet")
    assert read("rte") == expected


def test_glues_quotes_are_text_except_in_qqp():
    mrpc = '\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t1\t2\t"Open\tnull\n0\t3\t4\tshut"\tNA\n'
    assert rows("mrpc", mrpc) == [('"Open', "null", 1), ('shut"', "NA", 0)]
    qqp = 'id\tquestion1\tquestion2\tis_duplicate\n1\t"Is ""it"" so?"\t"Two\nlines"\t1\n'
    assert rows("qqp", qqp) == [('Is "it" so?', "Two\nlines", 1)]
    assert rows("cola", 'x\t1\t\t"Go."\nx\t0\t*\tHim go.\n') == [('"Go."', None, 1), ("Him go.", None, 0)]


def test_a_tsv_that_a_spreadsheet_quoted():
    assert rows("sst2", 'sentence\tlabel\n"a ""b"""\t1\nc\t0\n') == [('a "b"', None, 1), ("c", None, 0)]


def test_names_and_integers_give_the_same_classes():
    expected = [("a", "b", 2), ("c", "d", 0)]
    assert (
        rows("mnli", "sentence1\tsentence2\tgold_label\na\tb\tContradiction\nc\td\tENTAILMENT\ne\tf\t-\n") == expected
    )
    assert rows("mnli", "label\tpremise\thypothesis\n2\ta\tb\n0.0\tc\td\n-1\te\tf\n") == expected

    Path("train.tsv").unlink()
    features = {"label": {"names": ["contradiction", "neutral", "entailment"]}}
    columns = {"premise": ["a", "c", "e"], "hypothesis": ["b", "d", "f"], "label": [0, 2, -1]}
    table = pyarrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, "train-00000-of-00001.parquet")
    assert [tuple(example[1:]) for example in read("mnli")["train"]] == expected


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("rte", "train.tsv", "sentence1\tsentence2\tlabel\na\tb\t0\nc\td\n", "line 3: 2 fields"),
        ("rte", "train.tsv", "sentence1\tsentence2\tlabel\na\tb\tmaybe\n", "line 2: unknown label 'maybe'"),
        ("rte", "train.tsv", "sentence1\tsentence2\tlabel\na\tb\t2\n", "unknown label '2'"),
        ("rte", "train.tsv", "sentence1\tsentence2\tlabel\n", "no labelled rows"),
        ("stsb", "train.tsv", "sentence1\tsentence2\tscore\na\tb\tinf\n", "not a number from 0 to 5"),
        ("sst2", "train.csv", 'sentence,label\n"a\t1\nb\t0\nc",1\n', "line 2: a spreadsheet has joined rows"),
        ("squad", "train.json", squad_file([("q1", "Who?", "A cat.", "cat", 1e999)]), "not in SQuAD v1.1's format"),
        ("squad", "train.json", squad_file([("q1", "Who?", "A cat.", "cat", 2)] * 2), "q1.*same id"),
        ("squad", "train.json", squad_file([("q1", "Who?", "A cat.", "cat", 2)], "v2.0"), "SQuAD 2.0"),
        ("squad", "train.json", '{"data": [{"paragraphs": [{}]}]}', "not in SQuAD v1.1's format"),
        (
            "squad",
            "train.jsonl",
            '{"id": 1, "question": "", "context": "", "answers": {"text": [], "answer_start": []}}\n'
            '{"id": 2, "question": "", "context": "a", "answers": {"text": ["a"], "answer_start": [0]}}',
            "2.0",
        ),
    ],
)
def test_bad_files_are_named(task, name, content, message):
    with pytest.raises(UserError, match=message):
        rows(task, content, name)


def test_squad_offsets_survive_decomposed_accents():
    text = squad_file([("q1", "Ou\u0300?", "Cafe\u0301 a\u0300 Nice", "a\u0300 Nice", 5)])
    assert rows("squad", text, "train.json") == [("O\u00f9?", "Caf\u00e9 \u00e0 Nice", [(5, "\u00e0 Nice")])]


def test_wrong_answer_offsets_are_mended_or_left_out_in_one_note(capsys):
    context = "An owl met an owl."
    questions = [
        ("right", "Who?", context, "owl", 3),
        ("off", "Who?", context, "owl", 12),
        ("gone", "?", context, "x", 0),
    ]
    assert [label for _, _, label in rows("squad", squad_file(questions), "train.json")] == [
        [(3, "owl")],
        [(14, "owl")],
    ]
    (line,) = capsys.readouterr().err.splitlines()
    assert "2 question(s), such as off" in line and "else is no label" in line


@pytest.mark.parametrize("indent", [None, 1])
def test_the_hubs_rows_may_be_wrapped_in_data(indent):
    row = {"id": "q", "question": "Who?", "context": "A cat.", "answers": {"text": ["cat"], "answer_start": [2]}}
    content = json.dumps({"version": "1.1", "data": [row]}, indent=indent)
    assert rows("squad", content, "train.json") == [("Who?", "A cat.", [(2, "cat")])]


@pytest.mark.parametrize(
    ("answer", "is_noted"), [("\u6c34\u58f6", True), ("\u0e19\u0e49\u0e33", True), ("\u0447\u0430\u0439", False)]
)
def test_f1_is_doubted_where_words_have_no_spaces(capsys, answer, is_noted):
    Path("dev.json").write_text(squad_file([("q", "?", answer, answer, 0)]))
    read("squad")
    assert ("no spaces" in capsys.readouterr().err) == is_noted


def test_a_context_past_the_limit_is_refused():
    with pytest.raises(UserError, match="question q: a context may hold 1,000,000"):
        rows("squad", squad_file([("q", "?", "a " * 500_001, "a", 0)]), "train.json")


@pytest.mark.parametrize("before", [0, 25_000])
def test_how_quotes_are_read_does_not_depend_on_where_they_stand(before):
    content = "sentence\tlabel\n" + "plain\t0\n" * before + '"Come in\t1\nsit down\t0\nand eat"\t1\n'
    assert rows("sst2", content)[before:] == [('"Come in', None, 1), ("sit down", None, 0), ('and eat"', None, 1)]
    content = "sentence\tlabel\n" + "plain\t0\n" * before + '"Come in\nand eat"\t1\n'
    assert rows("sst2", content)[before:] == [("Come in\nand eat", None, 1)]


def test_another_tasks_folder_is_refused():
    Path("SST-2").mkdir()
    with pytest.raises(UserError, match="no folder for cola"):
        read("cola", "SST-2")


def test_download_then_read(monkeypatch):
    answers = [{"text": ["cat"], "answer_start": [2]}]
    tables = {
        "glue/rte": {"sentence1": ["a"], "sentence2": ["b"], "label": [1], "idx": [0]},
        "squad/plain_text": {"id": ["q"], "context": ["A cat."], "question": ["Who?"], "answers": answers},
    }
    for folder, columns in tables.items():
        Path("hub", folder).mkdir(parents=True)
        pyarrow.parquet.write_table(pyarrow.table(columns), f"hub/{folder}/validation-00000-of-00001.parquet")

    def snapshot(repo, revision, repo_type, allow_patterns, local_files_only, tqdm_class):
        root = Path("hub", repo.split("/")[1])
        return root if any(any(root.glob(pattern)) for pattern in allow_patterns) or local_files_only else None

    monkeypatch.setattr(hub, "answers", lambda: True)
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    run(download.main, "benchmarks --tasks rte squad")
    monkeypatch.setattr(hub, "answers", lambda: False)
    assert "cannot be reached" in refused(download.main, "benchmarks --tasks cola")  # the cache has only others
    shutil.rmtree("hub")
    assert read("rte", "benchmarks") == {"dev": [("0", "a", "b", 1)]}
    assert read("squad", "benchmarks") == {"dev": [("q", "Who?", "A cat.", [(2, "cat")])]}
