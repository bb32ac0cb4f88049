"""The whole of pretraining, beside the loop that anyone would write around transformers' RoBERTa."""

import pytest
import torch
import transformers
from helpers import load, log_of, read_json, set_up
from test_model import as_roberta

import data
import objectives
from extras.pretraining.settings import Settings
from support.runtime import seed_of

STEPS = 200
WARM_UP = 12  # 6% of them
BATCH_SIZE = 8
LR = 1e-3


def stock_model(objective, weights):
    """With our weights, under names that are written out apart from the exporter."""
    config = transformers.RobertaConfig(
        vocab_size=len(weights["encoder.tokens.weight"]),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=128,
        max_position_embeddings=514,
        type_vocab_size=1,
        layer_norm_eps=1e-5,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        num_labels=3,
    )
    if objective == "mlm":
        network = transformers.RobertaForMaskedLM(config)
        head = {network.lm_head.dense: "transform", network.lm_head.layer_norm: "norm"}
        network.lm_head.bias.data.copy_(weights["bias"])
    else:
        network = transformers.RobertaForTokenClassification(config)
        head = {network.classifier: "output"}
    encoder = {name.removeprefix("encoder."): weights[name] for name in weights if name.startswith("encoder.")}
    network.roberta.load_state_dict(as_roberta(encoder))
    for module, name in head.items():
        module.load_state_dict({kind: weights[f"{name}.{kind}"] for kind in ("weight", "bias")})
    return network


def plain_loop(network, objective, corpus):
    """One process, padded batches, and PyTorch's own clipping, AdamW and scheduler. Yields each step's loss."""
    sequences = corpus.rows(32)
    vocab = objectives.Vocabulary.from_texts(corpus.tokenizer.texts(), corpus.tokenizer.mask_id)
    spared = [weight for name, weight in network.named_parameters() if "bias" in name or "norm" in name.lower()]
    decayed = [weight for weight in network.parameters() if all(weight is not other for other in spared)]
    groups = [{"params": decayed, "weight_decay": 0.01}, {"params": spared, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, LR, betas=(0.9, 0.999), eps=1e-8)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP, (STEPS - step) / (STEPS - WARM_UP))
    )
    for step in range(STEPS):
        ids = torch.from_numpy(sequences.batch(sequences.for_step(step, BATCH_SIZE, seed=1)))
        rng = torch.Generator().manual_seed(seed_of(1, "corruption", step))
        corrupted, labels = getattr(objectives, objective)(ids, vocab, rng)
        loss = network(input_ids=corrupted, attention_mask=ids != corpus.tokenizer.pad_id, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.parametrize("objective", ["shuffle_random", "mlm"])
def test_200_steps_on_two_ranks_equal_a_plain_transformers_loop(pretrain, corpus, objective):
    flags = f"--objective {objective} --steps {STEPS} --batch-size {BATCH_SIZE} --lr {LR} --dropout 0 --days 1"
    folder = pretrain("run", flags, ranks=2)
    ours = torch.tensor([line["loss"] for line in log_of(folder)], dtype=torch.float64)

    corpus = data.Corpus(corpus)
    fresh = set_up(Settings(**read_json(folder / "config.json")["settings"]), corpus.folder).network.state_dict()
    network = stock_model(objective, fresh)
    theirs = torch.tensor(list(plain_loop(network, objective, corpus)), dtype=torch.float64)
    print(
        f"largest difference: {(ours - theirs).abs().max():.1e}, or {(ours / theirs - 1).abs().max():.1e} of the loss"
    )
    torch.testing.assert_close(ours, theirs, atol=0, rtol=1e-6)
    assert ours[-20:].mean() < 0.7 * ours[0]

    trained = stock_model(objective, load(folder / "day1.pt")["model"]).state_dict()
    for name, weight in network.state_dict().items():
        if not name.endswith("key.bias"):  # it changes no output, so its gradient is rounding noise that Adam enlarges
            torch.testing.assert_close(trained[name], weight, atol=1e-4, rtol=0)
