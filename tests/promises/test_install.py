import importlib
import random
import re
import shlex
import shutil
import site
import subprocess
import venv
import zipfile
from pathlib import Path

from helpers import ROOT, copy_of_plainbert, load, log_of, only, patterned_text, python, read_json, script, table, words

BLOCKS = re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs/guides/compare-an-objective.md").read_text(), re.DOTALL)
OBJECTIVE = next(text for language, text in BLOCKS if language == "python")


def test_the_wheel_works_outside_the_checkout(pets):
    built = python("-m pip wheel --no-deps --no-build-isolation --no-index -w dist", ROOT)
    assert built.returncode == 0, built.stderr
    (wheel,) = Path("dist").iterdir()
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"plainbert"}
    assert "plainbert/tools/compare/table1.csv" in names and not any(name.endswith(".pyc") for name in names)

    venv.create("env")  # with this environment's dependencies, but not its checkout
    (packages,) = Path("env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    installed = python("-m pip --python env/bin/python install --no-deps --no-index", wheel)
    assert installed.returncode == 0, installed.stderr

    def shell(*command):
        done = subprocess.run(words(*command), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    Path("data.py").write_text("raise SystemExit('the user has a data.py too')")
    torchrun = "env/bin/python -m torch.distributed.run --nproc_per_node 2"
    Path("mine.py").write_text(OBJECTIVE)
    flags = "--objective mine.py:STUTTER --size L1-H16-A2 --data sample --steps 5"
    assert "rehearsal" in shell(f"{torchrun} -m plainbert train {flags}")
    assert load(only("runs/*/day5.pt"))["head"]["kind"] == "mine.py:STUTTER"
    shell("env/bin/plainbert finetune --task custom --data pets --ckpt day5.pt --out out")
    assert read_json("out/results.json")["tasks"]["custom"]["dev_rows"] == 24

    shell("env/bin/plainbert export day5.pt exported")
    assert read_json("exported/config.json")["hidden_size"] == 16

    Path("library.py").write_text(
        "from plainbert import model, objectives; print(model.__file__, *objectives.OBJECTIVES)"
    )
    assert re.match(r".*/env/.*/plainbert/model.py mlm shuffle", shell("env/bin/python library.py"))


def test_the_guide_to_comparing_an_objective_can_be_followed(corpus, bank, in_process, monkeypatch, capsys):
    """Its commands as they stand, with two steps for each budget."""
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("ideas").mkdir()
    Path("ideas/mine.py").write_text(OBJECTIVE)
    shutil.copytree(bank, "my_treebank")
    Path("my_text").mkdir()
    rng = random.Random(0)
    for number in range(60):
        Path(f"my_text/{number}.txt").write_text(patterned_text(rng, 5))

    blocks = "".join(text for language, text in BLOCKS if not language)
    commands = [shlex.split(line) for line in blocks.replace("\\\n", "").splitlines()]
    assert len(commands) == 3
    for _, *arguments in commands:
        name, *flags = [word for word in arguments if word != "-m"]
        if name == "tools.compare":
            flags += ["--steps", "2"]
        importlib.import_module(name.removesuffix(".py")).main(flags)
    assert "STUTTER: Overwritten token detection." in capsys.readouterr().out
    rows = table("studies/stutter")
    assert list(rows) == ["mlm", "shuffle_random", "mine.py:STUTTER", "no pretraining"]
    assert all(row["Seeds"] == "3" and row["Part of speech"] for row in rows.values())
    assert "95% interval" in Path("studies/stutter/report.md").read_text()


def test_an_objective_added_to_the_table_learns(corpus):
    copy_of_plainbert(".")
    definition = OBJECTIVE[OBJECTIVE.index("def ") :]
    source = Path("objectives.py").read_text()
    Path("objectives.py").write_text(
        source.replace("OBJECTIVES = {", f'{definition}OBJECTIVES = {{"stutter": STUTTER,')
    )

    flags = "--objective stutter --size L1-H32-A2 --seq-len 32 --batch-size 8 --lr 3e-3 --steps 100 --out run --data"
    done = script("train.py", flags, corpus)
    assert done.returncode == 0, done.stderr
    assert load("run/day5.pt")["head"]["kind"] == "stutter"
    first, *_, last = [line["val_loss"] for line in log_of("run") if "val_loss" in line]
    assert last < first
