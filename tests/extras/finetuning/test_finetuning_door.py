"""finetune.py's door: what goes through it, and that the same work is the same on either side."""

import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from helpers import read_json, run, squad_file, words

import finetune
from extras.finetuning import command
from support import cli
from support.cli import BeyondThePaper


@pytest.mark.parametrize("task", finetune.TASKS)
def test_the_same_work_is_one_job_with_the_same_bits_on_either_side(task, glue, papers_model, monkeypatch, capsys):
    flags = f"--task {task} --ckpt {papers_model} --data {glue} --seeds 1 --epochs 2 --lr 1e-2 --max-train 16"
    command.main(words(flags, "--out door"))
    monkeypatch.delattr(command, "main")
    run(finetune.main, flags, "--out plain")
    door, plain = (read_json(f"{out}/results.json")["tasks"][task] for out in ("door", "plain"))
    assert door | {"seen_rows": {}} == plain
    for path in Path("plain").rglob("dev*"):
        assert path.read_text() == Path("door", *path.parts[1:]).read_text()
    capsys.readouterr()
    run(finetune.main, flags, "--out door")
    assert "finished before" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags", ["--help", "--save-best", "--lr 1e-3 1e-2", "--task custom", "--ckpt {small}", "--ckpt a/b", "--data ."]
)
def test_another_flag_task_model_or_layout_goes_through_it(glue, papers_model, checkpoints, flags):
    papers = words(f"--task rte --ckpt {papers_model} --data {glue}")
    assert cli.unless_beyond_the_paper(finetune.read_jobs, papers)
    assert (
        cli.unless_beyond_the_paper(finetune.read_jobs, papers + words(flags.format(small=checkpoints["mlm"]))) is None
    )


HEADER = "sentence1\tsentence2\tlabel\n"
QUESTION = ("q", "Who?", "A cat.", "cat", 2)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("RTE/dev.tsv", HEADER + '"a ""b"""\tc\t0\n'),
        ("RTE/dev.tsv", HEADER + "a\tb\tEntailment\n"),
        ("RTE/dev.tsv", HEADER + "a\tb\t0\tc\n"),
        ("RTE/dev.tsv", HEADER + "a\tb\t-\n"),
        ("RTE/dev.tsv", HEADER),
        ("RTE/dev.tsv", (HEADER + "caf\u00e9\tb\t0\n").encode("cp1252")),
        ("RTE/dev.tsv", (HEADER + "a\tb\t0\n").encode("utf-16")),
        ("STS-B/dev.tsv", "sentence1\tsentence2\tscore\na\tb\tnan\n"),
        ("QQP/dev.tsv", 'question1\tquestion2\tis_duplicate\n"a\tb\t0\nc"\td\t1\n'),
        ("squad/dev-v1.1.json", squad_file([QUESTION, QUESTION])),
        ("squad/dev-v1.1.json", squad_file([(*QUESTION[:4], 0)])),
        ("squad/dev-v1.1.json", None),  # a copy of train
        ("squad/test.json", squad_file([QUESTION])),
    ],
)
def test_a_file_that_only_has_the_published_name_is_not_read_as_published(glue, name, content):
    folder = Path(name).parent
    shutil.copytree(glue / folder, folder)
    task = finetune.TASKS[folder.name.lower().replace("-", "")]
    assert finetune.read_task(task, ".") == finetune.read_task(task, str(folder))
    content = content or Path("squad/train-v1.1.json").read_text()
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(BeyondThePaper):
        finetune.read_task(task, ".")


def test_the_hubs_files_give_the_examples_of_the_published_ones(glue):
    for task in finetune.TABLE_1:
        Path(task.name).mkdir()
        published = finetune.read_task(task, str(glue))
        texts = {"mnli": ["premise", "hypothesis"], "mrpc": ["sentence1", "sentence2"]}.get(
            task.name, task.columns[:-1]
        )
        for split, examples in published.items():
            rows = [dict(zip(texts, one[1:], strict=False)) | {"label": one.label, "idx": 0} for one in examples]
            if task.name == "squad":
                rows = [
                    {
                        "id": id,
                        "context": context,
                        "question": text,
                        "answers": {"text": [answer], "answer_start": [at]},
                    }
                    for id, text, context, ((at, answer),) in examples
                ]
            stem = "validation_matched" if (task.name, split) == ("mnli", "dev") else split.replace("dev", "validation")
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"{task.name}/{stem}-00000-of-00001.parquet")
        assert finetune.read_task(task, ".") == published
