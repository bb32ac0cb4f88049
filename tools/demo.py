"""Pretrain and fine-tune a tiny model, offline and in a few minutes: python -m tools.demo

The task is made by rule from the built-in sample, and is no benchmark: is this an English sentence, or its words in
random order? The same architecture without pretraining is fine-tuned beside it.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import data
import finetune
import train
from extras.finetuning.spreadsheets import as_csv
from support import cli, files

__all__ = ["main"]


@dataclass(frozen=True)
class Settings:
    out: str = cli.option("demo", "the folder for all that it writes", cli.path)
    steps: int = cli.option(300, "of pretraining", cli.count)


def write_word_order_task(corpus: data.Corpus, folder: Path) -> None:
    """Each sentence once as it is and once scrambled, in lower case and without punctuation: only order tells."""
    texts = (corpus.tokenizer.decode(corpus.tokens[a:b].tolist()) for a, b in pairwise(corpus.sentences))
    bare = dict.fromkeys(" ".join(word for word in text.lower().split() if word.isalpha()) for text in texts)
    sentences = [words for words in map(str.split, bare) if 8 <= len(words) <= 24]
    rng = random.Random(0)
    rng.shuffle(sentences)
    files.make_folder(folder)
    for split, part in {"dev": sentences[:200], "train": sentences[200:]}.items():
        files.check_ours(folder / f"{split}.csv", r"\Atext,label\n.*,in order\n.*,scrambled\n", "--out")
        rows = [("text", "label")]
        for words in part:
            rows += [(" ".join(words), "in order"), (" ".join(rng.sample(words, len(words))), "scrambled")]
        files.write_text(folder / f"{split}.csv", as_csv(rows))


def main(argv: Sequence[str] | None = None) -> None:
    settings = Settings(**cli.parse(Settings, __doc__, argv))
    run = Path(settings.out, "run")
    task = Path(settings.out, "word-order")
    recipe = "--objective shuffle_random --recipe fast --size tiny --data sample --seq-len 32 --batch-size 32"
    train.main([*recipe.split(), "--log-every", "50", "--steps", str(settings.steps), "--out", str(run)])

    write_word_order_task(data.Corpus(run / "sample"), task)
    scores = {}
    for name, extra in {"pretrained": [], "not pretrained": ["--from-scratch"]}.items():
        out = Path(settings.out, name.replace(" ", "-"))
        recipe = "--task custom --seeds 1 --epochs 2 --max-train 4000 --max-eval 400"
        finetune.main([*recipe.split(), *extra, "--ckpt", str(run / "day5.pt"), "--data", str(task), "--out", str(out)])
        scores[name] = files.read_json(out / "results.json")["tasks"]["custom"]["mean"]

    print("\nWord order, a toy task derived by rule from the built-in sample (accuracy; chance is 50):")
    for name, score in scores.items():
        print(f"  {name:15}{score:5.1f}")


if __name__ == "__main__":
    cli.run(main)
