"""Results that stay as they are for as long as their stage's version in support/identity.py does.

If a change is meant to alter them, raise that version, and add what the failure shows to fixtures/golden.json.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import PATTERNS, ROOT, conllu, load, log_of, only, read_json, run, squad_file

import data
import finetune
import train
from support import identity
from tools import probe

OBJECTIVES = "mlm shuffle random shuffle_random token_type first_char stop_word mlm_nsp mlm_sop mlm_whole_word mlm_span"
PRETRAININGS = [
    *(f"--objective {name}" for name in [*OBJECTIVES.split(), "electra", "bart", "mlm+repeated+shuffle"]),
    *(f"--arch {name}" for name in ("modern", "modernbert", "convbert", "electra")),
    "--objective mlm --rows full --final-rate 0.4 --out teacher",
    "--objective distill --teacher teacher/day1.pt",
    "--init teacher/day1.pt --objective shuffle_random",
]
FAST_PRETRAININGS = ["--objective mlm --recipe fast", "--objective mlm --recipe fast --arch modernbert"]
SENTENCES = [" ".join(text.split()[start : start + 4]) for text in PATTERNS for start in range(3)]
LABELS = {"class": "a b c".split(), "score": [1, 2.5, 4], "labels": [["a"], ["a", "b"], ["b"]]}
LABELS["tags"] = ["O B-X I-X O", "B-X O O O", "O O O B-Y"]


def preparation():
    documents = [f"Dr. Fox said {number}. {text.capitalize()}" * 9 for number, text in enumerate(PATTERNS * 9)]
    Path("text.txt").write_text("\n\n".join(documents))
    run(data.main, "text.txt --split-on blank-line --tokenizer corpus --out prepared")
    return {"fingerprint": [int(read_json("prepared/meta.json")["fingerprint"][:3], 16)]}


def pretraining(cases=PRETRAININGS):
    found = {}
    shared = "--data corpus --size L2-H8-A2 --seq-len 16 --batch-size 4 --steps 3 --days 1 --lr 1e-2 --log-every 1"
    for number, flags in enumerate(cases):
        run(train.main, shared, f"--device cpu --precision fp32 --out run{number}", flags)
        last = log_of("teacher" if "--out" in flags else f"run{number}")[-1]
        found[flags] = [last["loss"], last["grad_norm"], last["val_loss"]]
    return found


def fine_tuning():
    Path("squad").mkdir()
    questions = [(f"q{n}", "who?", text, text.split()[1], text.index(" ") + 1) for n, text in enumerate(SENTENCES)]
    for split in ("train", "dev"):
        Path(f"squad/{split}.json").write_text(squad_file(questions))
        for kind, labels in LABELS.items():
            Path(kind).mkdir(exist_ok=True)
            rows = [json.dumps({"text": text, "label": labels[n % 3]}) for n, text in enumerate(SENTENCES)]
            Path(kind, f"{split}.jsonl").write_text("\n".join(rows))
    found = {}
    for name in ["squad", *LABELS]:
        task = "squad" if name == "squad" else f"custom --kind {name}"
        flags = "--seeds 1 --epochs 2 --batch-size 5 --lr 1e-2 --device cpu --precision fp32 --save-best"
        run(finetune.main, f"--task {task} --data {name} --ckpt paper/last.pt --out {name}/out", flags)
        *_, (_, score) = sorted(read_json(only(f"{name}/out/*/*/*/result.json"))["history"], key=lambda one: one[1])
        weights = load(only(f"{name}/out/*/*/*/best.pt"))["model"]
        found[name] = [
            *weights["output.weight"].flatten()[:4].tolist(),
            score,
        ]
    return found


def probing():
    Path("bank").mkdir()
    Path("bank/train.conllu").write_text(conllu(40))
    Path("bank/dev.conllu").write_text(conllu(20))
    run(probe.main, "--ckpt paper/last.pt --data bank --device cpu --json probe.json")
    return {name: [read_json("probe.json")["models"][0][name]] for name in ("pos", "deprel")}


STAGES = {"preparation": preparation, "pretraining": pretraining, "fine-tuning": fine_tuning, "probe": probing}
STAGES["fast pretraining"] = lambda: pretraining(FAST_PRETRAININGS)


@pytest.mark.parametrize("stage", STAGES)
def test_results_change_only_with_their_stages_version(stage):
    shutil.copytree(ROOT / "tests/fixtures/format-1", ".", dirs_exist_ok=True)
    found = STAGES[stage]()
    key = f"{stage} {identity.VERSIONS.get(stage, 1)}"  # a corpus counts by its contents, and has no version
    golden = read_json(ROOT / "tests/fixtures/golden.json").get(key, {})
    expected = {name: pytest.approx(values, rel=2e-4, abs=1e-5) for name, values in golden.items()}
    assert found == expected, json.dumps({key: found})
