import ast

import pytest
import torch
import transformers
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

import model
from model import Config, Dropout, Encoder, MaskedLM, Packing, SequenceClassifier, TokenClassifier


def padded_batch(lengths, vocab_size=50):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randint(5, vocab_size, mask.shape).masked_fill(~mask, 1), mask


def small_encoder(dropout=0.0):
    torch.manual_seed(0)
    encoder = Encoder(Config.of_size("L2-H32-A4", 50, dropout=dropout))
    for weight in encoder.parameters():  # the initial weights are too small, and too alike, to show a slip
        weight.data += 0.1 * torch.randn_like(weight)
    return encoder


def as_roberta(ours):
    """Our weights or gradients under RobertaModel's names, written out apart from the exporter."""
    theirs = {
        "embeddings.word_embeddings.weight": ours["tokens.weight"],
        "embeddings.position_embeddings.weight": ours["positions.weight"],
        "embeddings.token_type_embeddings.weight": ours["segments.weight"],
    }
    for kind in ("weight", "bias"):
        theirs[f"embeddings.LayerNorm.{kind}"] = ours[f"norm.{kind}"]
        for i in range(2):
            names = ["attention_out", "attention_norm", "up", "down", "output_norm"]
            tensors = [*ours[f"layers.{i}.qkv.{kind}"].chunk(3), *(ours[f"layers.{i}.{name}.{kind}"] for name in names)]
            names = ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"]
            names += ["attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"]
            theirs |= {f"encoder.layer.{i}.{name}.{kind}": t for name, t in zip(names, tensors, strict=True)}
    return theirs


# Short and long rows take different paths, and so does a dropout rate that is above 0 but drops nothing.
@pytest.mark.parametrize("lengths", [[9, 2, 5], [130, 2, 77], [512, 3]])
@pytest.mark.parametrize("dropout", [0.0, 1e-12])
def test_outputs_and_gradients_equal_roberta(lengths, dropout):
    ours = small_encoder(dropout)
    config = transformers.RobertaConfig(
        vocab_size=50,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=128,
        max_position_embeddings=514,
        type_vocab_size=1,
        layer_norm_eps=1e-5,
    )
    theirs = transformers.RobertaModel(config, add_pooling_layer=False).eval()
    theirs.load_state_dict(as_roberta(ours.state_dict()))
    ids, mask = padded_batch(lengths)
    probe = torch.randn(sum(lengths), 32) / sum(lengths)

    outputs = ours(ids, mask)[mask], theirs(ids, mask).last_hidden_state[mask]
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=0)
    for output in outputs:
        (output * probe).sum().backward()
    gradients = as_roberta({name: weight.grad for name, weight in ours.named_parameters()})
    torch.testing.assert_close(gradients, {name: w.grad for name, w in theirs.named_parameters()}, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("size", "count"), [("base", 124_055_040), ("medium", 51_219_456), ("small", 38_609_920)])
def test_parameter_counts(size, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in Encoder(Config.of_size(size, 50_265)).parameters()) == count


@pytest.mark.parametrize("head", [MaskedLM, lambda encoder: TokenClassifier(encoder, 3)])
def test_scoring_some_tokens_equals_scoring_all(head):
    network = head(small_encoder())
    ids, mask = padded_batch([9, 2, 5])
    scored = mask & (torch.rand(mask.shape) < 0.4)
    outputs = network(ids, mask, scored=scored), network(ids, mask)[scored]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().mean(), list(network.parameters())) for y in outputs))


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_pooling_ignores_padding(pooling):
    network = SequenceClassifier(small_encoder(), 3, pooling)
    ids, mask = padded_batch([9, 4])
    states = network.encoder(ids[1:, :4], mask[1:, :4])[0]
    pooled = states[0] if pooling == "cls" else states.mean(0)
    torch.testing.assert_close(network(ids, mask.long())[1], network.output(network.pooler(pooled).tanh()))


def test_linear_layers_see_no_padding():
    encoder, seen = small_encoder(), []
    for module in encoder.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0].shape[:-1]))
    encoder(*padded_batch([40, 2, 3]))
    assert seen == [(45,)] * 8


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_has_its_rate_mean_gradient_and_seed(rate):
    dropout, x = Dropout(rate), torch.ones(1001, 1001, requires_grad=True)
    torch.manual_seed(0)
    y = dropout(x)
    y.sum().backward()
    dropped = y.flatten() == 0
    assert dropped.float().mean() == pytest.approx(rate, abs=2e-3)
    assert (dropped[1:] & dropped[:-1]).float().mean() == pytest.approx(rate**2, abs=2e-3)
    assert y.mean().item() == pytest.approx(1, abs=4e-3)
    assert torch.equal(x.grad, y)
    assert not torch.equal(dropout(x), y)
    torch.manual_seed(0)
    assert torch.equal(dropout(x), y)
    assert torch.equal(dropout.eval()(x), x)


def test_attention_weights_are_dropped_in_training():
    qkv = torch.cat([torch.zeros(1, 8, 16), torch.eye(8)[None]], dim=2)  # uniform weights, and values that show them
    torch.manual_seed(0)
    assert set(model.attention(qkv, None, 1, Dropout(0.5)).unique().tolist()) == {0.0, 0.25}


@pytest.mark.parametrize("head", [MaskedLM, lambda encoder: TokenClassifier(encoder, 3)])
def test_a_packing_made_ahead_gives_what_its_mask_gives(head):
    network = head(small_encoder())
    ids, mask = padded_batch([9, 2, 5])
    scored = mask & (torch.rand(mask.shape) < 0.4)
    assert torch.equal(network(ids, Packing.of(mask)), network(ids, mask))
    tokens = model.true_positions(scored[mask])
    assert torch.equal(network(ids, Packing.of(mask), scored=tokens), network(ids, mask, scored=scored))


def test_scored_selects_the_same_tokens_whatever_the_form_of_the_mask():
    encoder = small_encoder()
    ids, mask = padded_batch([9, 2, 5])
    scored = torch.rand(mask.shape) < 0.4
    expected = encoder(ids, mask)[scored & mask]
    for either_mask in (mask, mask.long(), Packing.of(mask)):
        for either_scored in (scored, model.true_positions(scored[mask])):
            torch.testing.assert_close(encoder(ids, either_mask, scored=either_scored), expected)


@given(st.lists(st.integers(1, 200), min_size=1, max_size=12), st.booleans())
def test_attention_by_length_equals_attention_on_padded_rows(lengths, is_sorted):
    _, mask = padded_batch(sorted(lengths, reverse=True) if is_sorted else lengths)
    rows, qkv = Packing.of(mask), torch.randn(sum(lengths), 3 * 128, requires_grad=True)
    plain = rows.pack(model.attention(rows.pad(qkv), mask[:, None, None], 4, Dropout(0.0)))
    outputs = model.attention_by_length(qkv, rows, 4, Dropout(0.0)), plain
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), qkv) for y in outputs), atol=1e-4, rtol=0)


def test_rows_are_grouped_while_that_pays():
    assert model.length_groups([512, 512, 500], 3 * 512, 8) == [[512], [512], [500]]
    assert model.length_groups([90] * 3 + [20] * 4, 3 * 512, 8) == [[90, 90, 90, 20], [20] * 3]
    assert model.length_groups([128] * 8 + [100] * 8, 3 * 128, 2) == [[128] * 8 + [100] * 8]


def test_the_widened_vocabulary_changes_no_logit_loss_or_gradient(monkeypatch):
    network = MaskedLM(small_encoder(), wide=True)
    ids, mask = padded_batch([9, 2, 5])

    def logits_loss_and_gradients():
        logits = network(ids, Packing.of(mask), scored=torch.arange(16))
        loss = torch.nn.functional.cross_entropy(logits, ids[mask])
        return logits, loss, torch.autograd.grad(loss, list(network.parameters()))

    narrow, *expected = logits_loss_and_gradients()
    monkeypatch.setattr(model, "is_eager_cpu", lambda x: False)
    wide, *found = logits_loss_and_gradients()
    assert (narrow.size(1), wide.size(1), MaskedLM(network.encoder)(ids, Packing.of(mask)).size(2)) == (50, 64, 50)
    torch.testing.assert_close((wide[:, :50], found), (narrow, expected))


@pytest.mark.parametrize("name", ["model.py", "objectives.py"])
def test_the_file_can_be_copied_alone(name):
    nodes = list(ast.walk(ast.parse((ROOT / name).read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert not {module.split(".")[0] for module in imported} & {path.stem for path in ROOT.iterdir()}
