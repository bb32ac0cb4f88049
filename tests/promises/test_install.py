import os
import re
import shutil
import site
import subprocess
import venv
import zipfile
from pathlib import Path

from helpers import ROOT, free_port, load, log_of, python, read_json, words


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
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(words(*command), capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    Path("data.py").write_text("raise SystemExit('the user has a data.py too')")
    torchrun = "env/bin/python -m torch.distributed.run --master_addr 127.0.0.1 --nproc_per_node 2 --master_port"
    assert "rehearsal" in shell(f"{torchrun} {free_port()} -m plainbert train --size L1-H16-A2 --data sample --steps 5")
    shell("env/bin/plainbert finetune --task custom --data pets --ckpt day5.pt --out out")
    assert read_json("out/results.json")["tasks"]["custom"]["dev_rows"] == 24

    Path("library.py").write_text(
        "from plainbert import model, objectives; print(model.__file__, *objectives.OBJECTIVES)"
    )
    assert re.match(r".*/env/.*/plainbert/model.py mlm shuffle", shell("env/bin/python library.py"))


def test_an_objective_added_as_the_docs_say_trains(corpus):
    for path in [*ROOT.glob("*.py"), ROOT / "support", ROOT / "extras"]:
        (shutil.copytree if path.is_dir() else shutil.copy)(path, path.name)
    function, row = re.findall(r"```python\n(.*?)```", (ROOT / "docs/adding-an-objective.md").read_text(), re.DOTALL)
    source = Path("objectives.py").read_text()
    Path("objectives.py").write_text(source.replace("OBJECTIVES = {\n", f"{function}\nOBJECTIVES = {{\n{row}"))

    name = row.split('"')[1]
    flags = f"--objective {name} --size L1-H32-A2 --seq-len 32 --batch-size 8 --lr 3e-3 --steps 100 --out run --data"
    done = python("train.py", flags, corpus)
    assert done.returncode == 0, done.stderr
    assert load("run/day5.pt")["head"]["kind"] == name and log_of("run")[-1]["val_loss"] < log_of("run")[0]["val_loss"]
