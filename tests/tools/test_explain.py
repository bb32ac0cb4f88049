import sys

import pytest
import transformers
from helpers import PATTERNS, refused, run

import train
from objectives import OBJECTIVES
from tools import explain, export


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")

    def shown(sentence, *flags):
        capsys.readouterr()
        explain.main([sentence, *map(str, flags)])
        blocks = [block.splitlines() for block in capsys.readouterr().out.split("\n\n")[:-1]]
        return {title.split(":")[0]: {row.split()[0]: row.split()[1:] for row in rows} for title, *rows in blocks}

    return shown


def test_every_objective_is_shown_at_work(shown, corpus):
    figure = shown(PATTERNS[0], "--tokenizer", corpus)
    assert list(figure) == list(OBJECTIVES)
    assert all(
        rows["tokens"] == "the cat had 12 kittens , and slept .".split() != rows["corrupted"]
        for rows in figure.values()
    )
    assert set(figure["shuffle_random"]["labels"]) == {"original", "shuffled", "random"}
    for before, after, label in zip(*figure["shuffle"].values(), strict=True):
        assert (before != after) == (label == "shuffled")


def test_a_checkpoint_adds_its_predictions(shown, checkpoints):
    (rows,) = shown("the cat \x1b[2J <mask>", "--ckpt", checkpoints["shuffle_random"]).values()
    assert len(rows["predicted"]) == len(rows["tokens"]) and set(rows["predicted"]) <= {
        "original",
        "shuffled",
        "random",
    }
    assert "\x1b" not in "".join(rows["tokens"]) and "<mask>" not in rows["tokens"]
    assert "no head for shuffle" in refused(explain.main, "cat --objective shuffle --ckpt", checkpoints["mlm"])


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("mlm_nsp", "tokens corrupted labels predicted pair guessed"),
        ("mlm_span", "tokens corrupted labels predicted"),
        ("electra", "tokens masked corrupted labels predicted"),
        ("bart", "tokens corrupted rebuilt"),
    ],
)
def test_other_systems_with_and_without_a_checkpoint(shown, corpus, name, lines):
    run(train.main, f"--objective {name} --size L1-H16-A2 --seq-len 32 --steps 1 --out run --data", corpus)
    trained = shown(" ".join(PATTERNS[:2]), "--ckpt", "run/day5.pt")[name]
    plain = shown(" ".join(PATTERNS[:2]), "--objective", name, "--tokenizer", corpus)[name]
    assert list(trained) == lines.split() and set(trained) - set(plain) <= {"predicted", "guessed", "rebuilt"}
    assert plain["tokens"] == trained["tokens"] != plain["corrupted"]


def test_colour_on_a_terminal(corpus, capsys, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    run(explain.main, "cat --objective first_char --tokenizer", corpus)
    assert "\x1b[33m<mask>\x1b[0m" in capsys.readouterr().out


@pytest.mark.parametrize("case", ["mlm", "repeated+mlm --recipe fast"])
def test_typed_masks_are_filled_as_transformers_fills_them(pretrain, capsys, case):
    path = pretrain("run", f"--objective {case} --steps 10") / "day5.pt"
    run(export.main, path, "exported")
    sentence = "the <mask> had 12 <mask>, and slept."
    capsys.readouterr()
    explain.main([sentence, "--ckpt", str(path)])
    lines = capsys.readouterr().out.splitlines()
    fill = transformers.pipeline("fill-mask", "exported", trust_remote_code=True)
    for line, theirs in zip(lines, fill(sentence), strict=True):
        assert line.split()[2:] == [
            word for one in theirs for word in (one["token_str"].strip(), f"{one['score']:.1%}")
        ]


def test_a_sum_shows_each_parts_labels(shown, corpus):
    rows = shown(PATTERNS[3], "--objective", "shuffle+repeated", "--tokenizer", corpus)["shuffle+repeated"]
    assert list(rows) == ["tokens", "corrupted", "shuffle_labels", "repeated_labels"]
    assert [label == "single" for label in rows["repeated_labels"]] == [token != "the" for token in rows["corrupted"]]
