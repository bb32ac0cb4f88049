"""The docs' examples, run as they are written: page by page, on made-up files, with a few steps for each budget.

A model of the Hub is a small export in a folder of the same name. test_install.py follows compare-an-objective.md.
"""

import dataclasses
import importlib
import json
import random
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, copy_of_plainbert, only, patterned_text, run, script, words

import model
import objectives
from extras.readers import benchmarks as own_benchmarks
from support import benchmarks, cli, hub
from tools import compare, export

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
COMMANDS = ["data", "train", "finetune"]
COMMANDS += [f"tools.{name}" for name in ("bench", "compare", "demo", "download", "explain", "export", "probe")]
BEHIND_THE_DOORS = ["extras.pretraining.settings", "extras.finetuning.settings"]
MODELS = ["google-bert/bert-base-uncased", "google/bert_uncased_L-2_H-128_A-2", "answerdotai/ModernBERT-base"]
MODELS += ["distilbert/distilbert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"]
# These are only parsed: they download data sets, time the machine, or are studies of over 50 jobs.
TOO_LARGE = re.compile(r"wikibooks|tools\.(bench|download)|--paper(?!.*--dry-run)|studies/six")


def blocks(page, language):
    return [text for kind, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", PAGES[page]) if kind == language]


def commands_of(page):
    """Each as its module and its arguments. A shell variable that the page sets is filled in."""
    text = "".join(blocks(page, "")).replace("\\\n", "")
    for name, value in re.findall(r'(?m)^(\w+)="(.*)"', text):
        text = text.replace(f"${name}", value)
    found = []
    for line in re.findall(r"(?m)^(?:python|torchrun --nproc_per_node 2) (?:-m )?(.*)", text):
        name, *arguments = shlex.split(line, comments=True)
        found.append((name.removesuffix(".py"), arguments))
    return found


def smaller(name, arguments):
    """The flags that make a command take a moment. They come last, so they win."""
    shape = "--seq-len 32 --batch-size 8"
    is_fresh = not re.search("--init|--continue-from", " ".join(arguments))
    if name == "train" and is_fresh and "--data" not in arguments:  # a rehearsal
        return words("--steps 2 --size L1-H16-A2 --data sample")
    if name == "train":
        return ["--steps", "2", *(words(shape, "--size L1-H16-A2") if is_fresh else ["--batch-size", "8"])]
    if name == "finetune":
        return words("--epochs 1 --seeds 1")
    if name == "tools.compare" and "--dry-run" not in arguments:
        own = arguments[arguments.index("--train-args") + 1] if "--train-args" in arguments else ""
        flags = ["--steps", "2", "--seeds", "1", "--finetune-args", "--epochs 1", "--task-data", "my_glue"]
        return [*flags, "--train-args", f"{own} {shape}", *(["--sizes", "L1-H16-A2"] if is_fresh else [])]
    return []


@pytest.fixture
def workspace(corpus, checkpoints, glue, bank, pets, in_process, monkeypatch):
    """The files that the pages speak of."""
    rng = random.Random(0)
    Path("my_text").mkdir()
    for number in range(80):
        Path(f"my_text/{number}.txt").write_text(patterned_text(rng, 4))
    Path("more.jsonl").write_text(json.dumps({"text": patterned_text(rng, 4)}))
    Path("reviews.csv").write_text("review,sentiment\n" + "".join(f"film {n},{'ab'[n % 2]}\n" for n in range(30)))
    Path("new.csv").write_text("review\na fine film\n")
    Path("my_wnut").mkdir()
    for split, count in {"train": 40, "dev": 8}.items():
        Path(f"my_wnut/{split}.conll").write_text("".join(f"{split}{n}\tO\ncat\tB-PET\n\n" for n in range(count)))
    copies = {
        "my_glue": glue,
        "my_questions": glue / "squad",
        "my_squad": glue / "squad",
        "my_treebank": bank,
        "my_task": pets,
    }
    for name, folder in (copies | {"runs/first": checkpoints["mlm"].parent}).items():
        shutil.copytree(folder, name)
    for name in MODELS:
        run(export.main, checkpoints["mlm"], name)
    monkeypatch.setattr(hub, "fetch_model", lambda *arguments: corpus)  # for the default tokenizer
    for module in (benchmarks, own_benchmarks):
        monkeypatch.setattr(module, "download", lambda task: glue)


def prepare_for(page, corpus):
    """What a page takes for granted."""
    made = " ".join(word for name, arguments in commands_of(page) if name != "train" for word in arguments)
    for folder in ("corpora/mine", "corpora/uncased"):
        if f"--out {folder}" not in made:
            shutil.copytree(corpus, folder)
    if page in ("README.md", "own-data.md"):  # day5.pt is then the one that the page trains
        shutil.rmtree("runs/first")
    if page == "long-runs.md":
        flags = "--out studies/first --objectives mlm --data corpora/mine --tasks stsb".split()
        compare.main([*flags, *smaller("tools.compare", flags)])
    if page == "using-a-model.md":
        flags = "--task custom --data my_task --ckpt day5.pt --seeds 1 --epochs 1 --save-best"
        run(importlib.import_module("finetune").main, flags)


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page) and page != "compare-an-objective.md"])
def test_a_pages_commands_run_one_after_another(page, workspace, corpus, capsys):
    prepare_for(page, corpus)
    for name, arguments in commands_of(page):
        command = importlib.import_module(name)
        if TOO_LARGE.search(shlex.join([name, *arguments])):
            compare.read_flags(arguments) if command is compare else cli.parse(command.Settings, "", arguments)
            continue
        arguments = [str(only("**/best.pt")) if word.endswith("/best.pt") else word for word in arguments]
        command.main([*arguments, *smaller(name, arguments)])
        assert capsys.readouterr().out, f"{name} printed nothing"

    for example in blocks(page, "python"):
        if "from transformers" in example:  # the other examples need libraries that the tests do not have
            exec(example, {})
            assert re.fullmatch(r"\[.*'label'.*'label'.*\]\n|labels: \[\d \d\]\n", capsys.readouterr().out)


def test_the_first_guides_edit_applies_and_starts_a_run_of_its_own(corpus):
    (diff,) = blocks("learn-the-method.md", "diff")
    was, now = (line[1:] for line in diff.splitlines())
    copy = copy_of_plainbert()
    _, arguments = commands_of("learn-the-method.md")[-1]
    arguments = [*arguments, *words("--steps 2 --size L1-H16-A2 --seq-len 32 --data", corpus)]
    importlib.import_module("train").main(arguments)
    assert was in (source := (copy / "model.py").read_text())
    (copy / "model.py").write_text(source.replace(was, now))
    done = script(copy / "train.py", *arguments)
    assert "before you edited model.py" in done.stderr and len(list(Path("runs").glob("*/day5.pt"))) == 2


@pytest.mark.parametrize("path", [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))])
def test_a_pages_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        page = path.parent / target if target else path
        assert page.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], anchor


def test_the_references_example_of_the_library_gives_a_loss(monkeypatch):
    package = type(sys)("plainbert")
    vars(package).update(model=model, objectives=objectives)
    monkeypatch.setitem(sys.modules, "plainbert", package)
    (example,) = blocks("reference.md", "python")
    exec(example, names := {})
    assert names["loss"].item() == pytest.approx(1.1, abs=0.3)  # three classes, guessed


@pytest.mark.parametrize("page", PAGES)
def test_a_page_names_only_real_flags(page):
    settings = [importlib.import_module(name).Settings for name in [*COMMANDS, *BEHIND_THE_DOORS]]
    real = {cli.flag(field.name) for one in settings for field in dataclasses.fields(one)}
    torchruns = {"--nproc_per_node", "--nnodes", "--local_addr"}
    prose = re.sub(r"(?ms)^```bash\n.*?^```", "", PAGES[page])  # SLURM's script
    assert set(re.findall(r"(?<![\w#-])--[a-z][a-z_-]+", prose)) <= real | torchruns | {"--help"}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_names_only_real_files_and_functions(page):
    for path in re.findall(r"`((?:support|extras|tools|tests)/[\w/]+\.\w+)`", PAGES[page]):
        assert (ROOT / path).exists(), path
    for module, name in re.findall(r"`(model|objectives|data|train|finetune)\.(?!py`)([\w.]+)`", PAGES[page]):
        if not re.fullmatch(r"char\.bmes|csv|onnx", name):  # of files
            assert eval(name, vars(importlib.import_module(module)))
