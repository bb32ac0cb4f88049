"""The intervals in simulated studies, and the sentences and marks that are made of them."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats

from tools.compare import evidence, tables, verdict
from tools.compare.rows import Model, Row, Scoring, StoredJob
from tools.compare.study import Arm, Comparison, Study

STUDIES = 400


def simulated_row(rng, difficulty, seeds, luck, edge=0.0):
    """Examples are hard or easy for all, a row has its own taste in them, and each pretraining has its own luck."""
    taste = 0.5 * rng.standard_normal(len(difficulty))
    replicates = []
    for _ in range(seeds):
        skill = 1 + edge + luck * rng.standard_normal()
        hits = skill + taste + 0.5 * rng.standard_normal(len(difficulty)) > difficulty
        replicates.append(replicate_of(hits, range(len(hits))))
    return np.array(replicates)


def replicate_of(hits, passages):
    return evidence.replicate(100 * hits.mean(), evidence.swings_of(lambda kept: 100 * hits[kept].mean(), passages))


def simulated_leads(seeds, luck, edge=0.0, studies=STUDIES):
    rng = np.random.default_rng(0)
    leads = []
    for _ in range(studies):
        difficulty = 2 * rng.standard_normal(400)
        one, other = (
            simulated_row(rng, difficulty, seeds[0], luck, edge),
            simulated_row(rng, difficulty, seeds[1], luck),
        )
        leads.append(evidence.lead(one, other))
    return leads


@pytest.mark.parametrize(("seeds", "luck"), [((3, 3), 0.1), ((2, 2), 0.5), ((5, 3), 0.5), ((3, 3), 0), ((1, 1), 0)])
def test_rows_that_do_not_differ_are_told_apart_in_about_one_study_in_twenty_at_most(seeds, luck):
    assert np.mean([lead.is_clear for lead in simulated_leads(seeds, luck)]) <= 0.06


def test_a_planted_difference_is_found_and_its_interval_holds_the_truth():
    leads = simulated_leads((3, 3), luck=0.1, edge=0.6)
    spread = np.sqrt(2**2 + 0.5**2 + 0.5**2 + 0.1**2)
    truth = 100 * (scipy.stats.norm.cdf(1.6 / spread) - scipy.stats.norm.cdf(1 / spread))  # 9 points
    assert np.mean([lead.is_clear and lead.points > 0 for lead in leads]) >= 0.9
    assert np.mean([abs(lead.points - truth) <= lead.margin for lead in leads]) >= 0.94


def with_equal_examples(scores):
    return np.array(scores)[:, None].repeat(1 + evidence.GROUPS, 1)


def test_the_seeds_margin_is_tukeys():
    rows = [[60.0, 63.0, 61.0, 64.0], [55.0, 57.5], [58.0, 60.0, 57.0]]
    column = list(map(with_equal_examples, rows))
    points, margin = evidence.lead(column[0], column[1], column)
    expected = scipy.stats.tukey_hsd(*rows).confidence_interval()
    assert (points - margin, points + margin) == pytest.approx((expected.low[0, 1], expected.high[0, 1]), rel=1e-3)
    for freedom in (1, 2, 39, 1000):
        assert evidence.tukey(2, freedom) == pytest.approx(scipy.stats.t.ppf(0.975, freedom), rel=1e-3)


def test_examples_that_share_a_passage_are_left_out_together():
    """Each of two equal models knows some passages, and gets all ten of their questions right."""
    rng, passages = np.random.default_rng(0), np.arange(800) % 80
    marks = []
    for _ in range(200):
        one, other = (replicate_of((rng.random(80) < 0.5)[passages], passages)[None] for _ in range(2))
        marks.append(evidence.lead(one, other).is_clear)
    assert np.mean(marks) <= 0.08  # it is about half, if they are left out singly


def studies(deviations, lead=0, count=4000):
    """For each study with three seeds: the best arm, and how many arms are marked as clearly behind it."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        scores = rng.standard_normal((len(deviations), 3)) * np.array(deviations)[:, None]
        scores[0] += lead
        column = list(map(with_equal_examples, scores))
        best, *others = np.argsort(-scores.mean(1))
        least = 2 * np.sqrt(scores.var(1, ddof=1).mean() * 2 / 3)  # no margin is narrower, which saves most calls
        far = [other for other in others if scores[best].mean() - scores[other].mean() > least]
        yield best, sum(evidence.lead(column[best], column[other], column).is_clear for other in far)


@pytest.mark.parametrize("arms", [3, 4, 7])
def test_equal_arms_get_a_false_mark_in_about_one_study_in_twenty_and_few_more_if_one_is_erratic(arms):
    assert 0.03 <= np.mean([behind > 0 for _, behind in studies([2] * arms)]) <= 0.06
    assert np.mean([behind > 0 for _, behind in studies([10] + [2] * (arms - 1))]) <= 0.08


def test_a_clear_lead_over_six_arms_is_found():
    assert np.mean([found == (0, 6) for found in studies([2] * 7, lead=9, count=500)]) >= 0.7


def test_a_row_whose_seeds_vary_far_more_keeps_its_own_variance():
    column = list(map(with_equal_examples, [[50.0, 56.0, 62.0], *[[47.5, 48.0, 48.5]] * 6]))
    assert not evidence.lead(column[0], column[1], column).is_clear


LABELS = ["entailment", "entailment", "entailment", "not_entailment"] * 100  # the majority class scores 75


RTE = (Scoring("rte", "accuracy", frozenset()),)


def row_of(name, *pretrainings, pretrained=True, arch="", size="tiny"):
    """For each pretraining seed, the accuracies of its fine-tunings. All get the same examples right first."""
    model = Model(name, size, arch)
    arm = Arm(model, name, size, [SimpleNamespace() for _ in pretrainings if pretrained])
    wrong = {"entailment": "not_entailment", "not_entailment": "entailment"}
    for number, scores in enumerate(pretrainings):
        stored = {"task": "rte", "metric": "accuracy", "runs": [{"seed": 0}], "model": {"pooling": "cls"}}
        stored |= {
            "train_rows": 1,
            "dev_rows": 1,
            "settings": dict.fromkeys(["dropout", "max_length", "max_train", "max_eval"]),
        }
        job = StoredJob("rte", Path(f"{name}{number}"), 0, stored)
        for seed, score in enumerate(scores):
            lines = [
                json.dumps({"label": label, "prediction": label if place < 4 * score else wrong[label]})
                for place, label in enumerate(LABELS)
            ]
            (job.path / f"seed{seed}").mkdir(parents=True)
            (job.path / f"seed{seed}/dev.jsonl").write_text("\n".join(lines))
            swings = evidence.swings(stored, job.path, seed)
            arm.rows.append(Row(model, number, None, RTE[0], seed, score, score, 1e-3, swings, job))
    return arm


def study_of(arms):
    return Study(list(arms), [Comparison("", list(arms))], {"RTE": RTE}, [])


def said(*rows):
    study = study_of(rows)
    return "\n".join([*verdict.verdicts(study.leading, study.comparisons), *verdict.cautions(study)])


def cells(rows):
    return tables.cells(Comparison("", rows), RTE)


def test_the_verdict_names_the_best_and_its_lead_and_places_every_other_arm():
    rows = [row_of("a", [88], [90], [92]), row_of("b", [87], [89], [91]), row_of("c", [77], [78], [79])]
    # The pooled variance is 3, so Tukey's margin is 3.068 * sqrt(2 * 3 / 3) = 4.3. The seeds account for all else.
    assert said(*rows) == (
        "- **RTE (dev accuracy):** `a` scores highest with 90.0, 1.0 points ahead of `b` (95% interval -3.3 to 5.3). "
        "Not significantly different: `b` 89.0. Clearly behind: `c` 78.0."
    )
    assert cells(rows) == ["90.0 (2.0) *", "89.0 (2.0) ~", "78.0 (1.0)"]
    assert "`a` is best with 90.0, 12.0 points ahead of `c`" in said(rows[0], rows[2])


def test_marks_and_sentences_allow_for_the_number_of_rows_and_count_the_baselines():
    rows = [row_of("c", [89], [90], [91]), row_of("d", [84], [85], [86])]
    assert cells(rows)[1] == "85.0 (1.0)"
    rows += [row_of(f"e{number}", [84], [86], [88]) for number in range(5)]
    assert cells(rows)[1] == "85.0 (1.0) ~" and "`d`" in said(*rows).partition("Not signif")[2]

    baseline = row_of("published", [98, 99], pretrained=False, size="other")
    overall, ours = said(*rows, baseline).split("Without the baselines, ")
    assert "`published` is best" in overall and ours.startswith("`c` scores highest with 90.0, 4.0 points ahead")
    assert "`d`" in ours.partition("Not signif")[2] and "published" not in ours
    assert [cell[-1] for cell in cells([*rows[:2], baseline])] == [")", ")", "*"]


def test_fine_tuning_seeds_are_no_replicates_of_a_pretraining():
    rows = [row_of("a", [95] * 5, [85] * 5), row_of("b", [88] * 5, [78] * 5)]
    assert "Not significantly different: `b`" in said(*rows) and "leave out" not in said(*rows)


def test_pairing_tells_apart_what_the_dev_sets_size_alone_would_not():
    """Unpaired, the margin of 83 against 80 on 400 examples is 5.4. With one seed, what is left out is said."""
    text = said(row_of("a", [83]), row_of("b", [80]))
    assert "`a` is best" in text and "one pretraining seed of `a` and `b`" in text and "luck of pretraining" in text


def test_no_row_is_best_that_does_not_beat_the_majority_class():
    rows = [row_of("a", [75, 75]), row_of("b", [75, 75]), row_of("c", [60, 60])]
    assert "no arm beats the majority class, which scores 75.0" in said(*rows)
    assert cells(rows) == ["75.0 (0.0)", "75.0 (0.0)", "60.0 (0.0)"]
    assert Comparison("", rows).floors(RTE) == {"the majority class": 75}
    assert "not clearly above the majority class" in said(row_of("d", [76]), *rows)


def test_a_gain_is_over_the_untrained_encoder_of_the_same_architecture():
    pretrained = [("a", 60, 62), ("b", 60, 62), ("b", 30, 31), ("a", 60), ("c", 70, 71)]
    rows = [row_of(f"row{n}", scores, arch=arch) for n, (arch, *scores) in enumerate(pretrained)]
    rows += [row_of("x", [50, 50.5, 51], pretrained=False, arch="a")]
    rows += [row_of("y", [58, 60, 62], pretrained=False, arch="b")]
    assert [line[2] for line in tables.gains(study_of(rows))] == ["RTE (dev)", "+10.5", "+1.0 ~", "-29.5", "+9.5 ?"]
    assert tables.gains(study_of(rows[:5]))[1:] == []


def test_the_table_for_a_paper():
    lines = [["Size", "Pretraining", "A", "B"], ["tiny", "[a_b]", "61.0 (1.4) *", ""], ["tiny", "c%", "60.0 ~", "-1.0"]]
    lines = [lines[0] + tables.ABOUT, lines[1] + ["3 x 1"], lines[2] + ["3"]]
    assert tables.as_booktabs({"": lines}, "Marks.").splitlines()[3:] == [
        r"\begin{tabular}{lccc}",
        r"\toprule",
        r"Pretraining & A & B & Seeds \\",
        r"\midrule",
        r"{[a\_b]} & $\mathbf{61.0}_{\pm 1.4}$ & -- & 3 $\times$ 1 \\",
        r"{c\%} & $60.0^{\dagger}$ & $-1.0$ & 3 \\",
        r"\bottomrule",
        r"\end{tabular}",
        r"\caption{Marks.}",
        r"\end{table*}",
    ]
