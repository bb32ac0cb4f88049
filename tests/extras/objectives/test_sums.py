import itertools
import math

import pytest
import torch
import transformers
from helpers import assert_same_weights, load, log_of, mean_loss, run, set_up, system_of
from hypothesis import given, settings
from hypothesis import strategies as st

import data
from extras.objectives import parts
from extras.pretraining.settings import Settings
from objectives import IGNORE, OBJECTIVES, TOKEN_TYPES
from tools import export

NAMES = list(parts.built_in())
token_rows = st.lists(st.lists(st.integers(0, 11), max_size=30), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def tokenizer(corpus):
    return data.Corpus(corpus).tokenizer


def padded(rows, system):
    """From indices of a few words, so that many repeat."""
    words = system.tokenizer.encode([" the cat had 12 kittens, and slept. dog barks at"])[0]
    framed = [torch.tensor(system.tokenizer.join([words[number] for number in row])[0]) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(framed, batch_first=True, padding_value=system.tokenizer.pad_id)


def is_true(name, label, place, before, seen, vocab):
    """Said anew from each objective's definition, of a row as it was and as the model sees it."""
    was, now = before[place], seen[place]
    if name == "repeated":
        return label == (seen.count(now) > 1) and now != vocab.mask_id
    if name == "mlm":
        return label == was
    if name in ("token_type", "first_char", "stop_word"):
        is_stop_word = TOKEN_TYPES[vocab.token_type[was]] == "stop word"
        return now == vocab.mask_id and label == (is_stop_word if name == "stop_word" else getattr(vocab, name)[was])
    kind = OBJECTIVES[name].classes[label]
    if kind == "original":
        return now == was
    return now != was and now != vocab.mask_id and (kind == "random" or now in before)


@pytest.mark.parametrize("names", [*itertools.permutations(NAMES, 2), NAMES, NAMES[::-1]], ids="+".join)
def test_every_label_is_true_of_the_row_that_the_model_sees(tokenizer, names):
    system = system_of(Settings("+".join(names), rate=0.3), tokenizer)

    @settings(max_examples=10)
    @given(token_rows, st.integers(0, 2**32))
    def check(rows, seed):
        ids = padded([*rows, list(range(12)) * 40], system)
        seen, labels = system.corrupt(ids, torch.Generator().manual_seed(seed))
        special = ~system.vocab.is_text[ids]
        assert seen[special].equal(ids[special]) and (labels[special] == IGNORE).all()
        assert (labels != IGNORE).flatten(0, 1).any(0).all()  # no part is crowded out
        before, after = ids.tolist(), seen.tolist()
        for row, place, part in (labels != IGNORE).nonzero().tolist():
            label = int(labels[row, place, part])
            assert is_true(names[part], label, place, before[row], after[row], system.vocab), names[part]

    check()


def test_a_token_that_one_part_changed_is_scored_by_no_other_that_corrupts(tokenizer):
    system = system_of(Settings("shuffle+mlm+random"), tokenizer)
    ids = padded([list(range(12)) * 20] * 20, system)
    seen, labels = system.corrupt(ids, torch.Generator().manual_seed(0))
    assert ((labels != IGNORE).sum(2)[seen != ids] == 1).all()


def test_repeated_alone_changes_nothing(tokenizer):
    system = system_of(Settings("repeated"), tokenizer)
    ids = padded([[0, 1, 2, 0, 3], [1, 1], []], system)
    seen, labels = system.corrupt(ids, torch.Generator())
    assert seen.equal(ids)
    assert [[label for label in row if label != IGNORE] for row in labels[..., 0].tolist()] == [
        [1, 0, 0, 1, 0],
        [1, 1],
        [],
    ]


@pytest.mark.parametrize(("short_steps", "reaches_the_last_layer"), [(10, False), (0, True)])
def test_in_a_run_that_starts_short_the_lower_layers_must_do_the_matching(corpus, short_steps, reaches_the_last_layer):
    given = {"batch_size": 4, "seq_len": 32, "short_steps": short_steps}
    session = set_up(Settings("mlm+repeated", "L2-H32-A2", **given), corpus)
    (_, matching), _ = session.system.loss_sums(session.network, session.system.pack(session.held_out))
    matching.backward()
    first, last = (layer.qkv.weight.grad for layer in session.network.encoder.layers)
    assert first.any() and (last is not None) == reaches_the_last_layer


def test_the_loss_is_the_weighted_sum_of_each_parts_mean(corpus):
    given = {"batch_size": 4, "seq_len": 32, "dropout": 0.0, "loss_weights": (0.5, 2.0, 3.0)}
    session = set_up(Settings("shuffle_random+mlm+repeated", "L1-H32-A2", **given), corpus)
    network, (ids, mask, labels) = session.network, session.held_out
    hidden = network.encoder(ids, mask)
    shuffled, masked, repeated = labels.flatten(0, 1).unbind(1)
    three_way, binary = (head.output(hidden).flatten(0, 1) for head in network.heads)
    functional = torch.nn.functional
    means = [
        functional.cross_entropy(three_way, shuffled),
        functional.cross_entropy(network(ids, mask).flatten(0, 1), masked),
        functional.binary_cross_entropy_with_logits(
            binary[repeated != IGNORE, 0], repeated[repeated != IGNORE].float()
        ),
    ]
    loss, _ = mean_loss(session.system, network, session.held_out)
    torch.testing.assert_close(loss, 0.5 * means[0] + 2 * means[1] + 3 * means[2])


def test_the_log_has_each_parts_loss_whatever_the_ranks(pretrain):
    flags = "--objective mlm+shuffle_random+repeated --loss-weights 1 2 4 --dropout 0 --steps 4"
    one, two = pretrain("one", flags), pretrain("two", f"{flags} --micro-batch-size 3", ranks=2)
    assert_same_weights(one / "day5.pt", two / "day5.pt", 1e-5)
    first, *_, last = log_of(two)
    assert first["repeated_loss"] == pytest.approx(math.log(2), abs=0.05)  # before its weight
    for prefix in ("", "val_"):
        mlm, shuffled, repeated = (last[f"{prefix}{name}_loss"] for name in ("mlm", "shuffle_random", "repeated"))
        assert last[f"{prefix}loss"] == pytest.approx(mlm + 2 * shuffled + 4 * repeated, rel=1e-5)


def test_a_sum_with_mlm_exports_as_a_masked_lm(pretrain):
    path = pretrain("run", "--objective repeated+mlm --steps 2") / "day5.pt"
    run(export.main, path, "exported")
    theirs = transformers.AutoModelForMaskedLM.from_pretrained("exported")
    assert theirs.get_output_embeddings().bias.equal(load(path)["model"]["bias"])
