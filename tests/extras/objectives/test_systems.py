"""The networks in extras/ against transformers' with the same weights, and each system through the real commands."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from helpers import (
    ROOT,
    assert_same_weights,
    load,
    log_of,
    mean_loss,
    on_ranks,
    read_json,
    refused,
    run,
    set_up,
)

import finetune
import train
from extras.encoders import ENCODERS
from extras.encoders.convbert import ConvEncoder
from extras.objectives import SYSTEMS, distill, electra
from extras.pretraining.settings import Settings
from model import Config
from objectives import IGNORE, OBJECTIVES
from tools import export

SMALL = "--size L2-H32-A4 --seq-len 32 --batch-size 8 --lr 3e-3 --precision fp32 --device cpu"
BERT_NAMES = {  # ours, as patterns, and theirs
    r"^tokens": "embeddings.word_embeddings",
    r"^positions": "embeddings.position_embeddings",
    r"^segments": "embeddings.token_type_embeddings",
    r"^norm": "embeddings.LayerNorm",
    r"^layers": "encoder.layer",
    r"\.q\.": ".attention.self.query.",
    r"\.k\.": ".attention.self.key.",
    r"\.v\.": ".attention.self.value.",
    r"attention_out": "attention.output.dense",
    r"attention_norm": "attention.output.LayerNorm",
    r"\.up\.": ".intermediate.dense.",
    r"\.down\.": ".output.dense.",
    r"output_norm": "output.LayerNorm",
}


def renamed(module, names, prefix=""):
    """The module's weights under other names, with joined projections taken apart."""
    weights = {}
    for name, weight in module.state_dict().items():
        joined, parts = ("key_value", "kv") if "key_value" in name else ("qkv", "qkv" if "qkv" in name else "-")
        for letter, part in zip(parts, weight.chunk(len(parts)), strict=True):
            new = name.replace(joined, letter)
            for pattern, theirs in names.items():
                new = re.sub(pattern, theirs, new)
            weights[prefix + new] = part
    return weights


def as_bert(encoder, prefix=""):
    weights = renamed(encoder, BERT_NAMES, prefix)
    name = prefix + "embeddings.position_embeddings.weight"
    return weights | {name: weights[name][2:]}


def sizes(config):
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "intermediate_size": config.feed_forward,
        "type_vocab_size": config.segments,
        "layer_norm_eps": config.norm_eps,
    }


def stirred(network):
    """Initial weights are too small, and too alike, to show a slip."""
    torch.manual_seed(0)
    for weight in network.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    return network.eval()


def session_of(corpus, name, **settings):
    session = set_up(Settings(name, "L2-H32-A4", batch_size=4, seq_len=32, **settings), corpus)
    return session.system, stirred(session.network), session.held_out


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_mlm_nsp_equals_bert_for_pretraining(corpus):
    system, ours, batch = session_of(corpus, "mlm_nsp")
    theirs = transformers.BertForPreTraining(transformers.BertConfig(**sizes(ours.encoder.config))).eval()
    weights = as_bert(ours.encoder, "bert.") | renamed(ours.pooler, {}, "bert.pooler.dense.")
    weights |= renamed(ours.transform, {}, "cls.predictions.transform.dense.")
    weights |= renamed(ours.norm, {}, "cls.predictions.transform.LayerNorm.")
    weights |= {f"cls.predictions.{name}": ours.bias for name in ("bias", "decoder.bias")}
    weights["cls.predictions.decoder.weight"] = ours.encoder.tokens.weight
    for name, weight in ours.pair.state_dict().items():  # one logit z is the two logits (0, z)
        weights[f"cls.seq_relationship.{name}"] = torch.cat([0 * weight, weight])
    theirs.load_state_dict(weights)

    loss, ((tokens, _), (pairs, answers)) = mean_loss(system, ours, batch)
    expected = theirs(batch.ids, batch.mask, batch.segments, labels=batch.labels, next_sentence_label=answers)
    assert not batch.mask.all() and set(answers.tolist()) == {0, 1}
    assert_close(tokens, expected.prediction_logits[batch.labels != IGNORE])
    assert_close((loss, pairs), (expected.loss, expected.seq_relationship_logits[:, 1:]))


def test_electra_equals_its_two_stock_models(corpus):
    system, ours, batch = session_of(corpus, "electra")
    small, shared = ours.generator, as_bert(ours.encoder, "electra.")
    config = transformers.ElectraConfig(**sizes(ours.encoder.config), embedding_size=32)
    discriminator = transformers.ElectraForPreTraining(config).eval()
    weights = renamed(ours.dense, {}, "discriminator_predictions.dense.")
    discriminator.load_state_dict(
        shared | weights | renamed(ours.output, {}, "discriminator_predictions.dense_prediction.")
    )
    config = transformers.ElectraConfig(**sizes(small.body.config) | {"vocab_size": len(small.bias)}, embedding_size=32)
    generator = transformers.ElectraForMaskedLM(config).eval()
    weights = (
        shared | renamed(small.body, BERT_NAMES, "electra.") | renamed(small.project, {}, "electra.embeddings_project.")
    )
    weights |= renamed(small.transform, {}, "generator_predictions.dense.")
    weights |= renamed(small.norm, {}, "generator_predictions.LayerNorm.")
    generator.load_state_dict(
        weights | {"generator_lm_head.weight": ours.encoder.tokens.weight, "generator_lm_head.bias": small.bias}
    )
    assert config.hidden_size == 8

    masked = batch.labels != IGNORE
    filled = ours(system.pack(batch))[1]
    assert torch.equal(filled[~masked], batch.ids[~masked]) and system.vocab.is_text[filled[masked]].all()
    replaced = masked & (filled != batch.labels)
    first, second = generator(batch.ids, batch.mask, labels=batch.labels), discriminator(filled, batch.mask)
    theirs = torch.nn.BCEWithLogitsLoss()(second.logits[batch.text], replaced[batch.text].float())
    loss, ((guesses, _), (verdicts, labels)) = mean_loss(system, ours, batch)
    assert_close((guesses, verdicts[:, 0]), (first.logits[masked], second.logits[batch.text]))
    assert_close((loss, labels), (first.loss + 50 * theirs, replaced[batch.text].long()))


def test_electras_samples_follow_the_softmax_and_a_right_one_is_original(corpus):
    logits, draws = torch.tensor([9.0, 0.0, 1.0, 9.0, 2.0]).expand(10_000, 5), torch.arange(10_000) / 10_000
    shares = electra.sample(logits, draws, torch.tensor([1, 2, 4])).bincount() / 10_000
    assert shares.tolist() == pytest.approx([0, 0.0900, 0.2447, 0, 0.6652], abs=1e-3)

    system, network, batch = session_of(corpus, "electra")
    commonest = batch.labels[batch.labels != IGNORE].mode().values
    network.generator.bias.data[commonest] = 1e3
    (_, hidden), (_, replaced) = mean_loss(system, network, batch)[1]
    assert replaced.sum() == (hidden != commonest).sum() < len(hidden)


def stock_bart(ours):
    config = ours.encoder.config
    shape = {"layers": config.layers, "attention_heads": config.heads, "ffn_dim": config.feed_forward}
    both = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in shape.items()}
    theirs = transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=config.vocab_size, d_model=32, max_position_embeddings=512, **both)
    )
    names = {
        r"^(encoder\.)?": lambda found: "model.encoder." if found[1] else "model.decoder.",
        r"coder\.(tokens|positions)": r"coder.embed_\1",
        r"coder\.norm": "coder.layernorm_embedding",
        r"(\d)\.([qkv])\.": r"\1.own.\2.",
        r"attention_(out|norm)": r"own.\1",
        r"\.own\.": ".self_attn.",
        r"\.cross\.": ".encoder_attn.",
        r"attn\.(q|k|v|out)(uery)?\.": r"attn.\1_proj.",
        r"attn\.norm": "attn_layer_norm",
        r"\.up\.": ".fc1.",
        r"\.down\.": ".fc2.",
        r"output_norm": "final_layer_norm",
    }
    weights = renamed(ours, names)
    weights["model.encoder.embed_positions.weight"] = ours.encoder.positions.weight + weights.pop(
        "model.encoder.segments.weight"
    )
    weights["model.decoder.embed_positions.weight"] = torch.cat([torch.zeros(2, 32), ours.positions.weight])
    weights |= {
        f"{name}.weight": ours.encoder.tokens.weight
        for name in ("lm_head", "model.shared", "model.decoder.embed_tokens")
    }
    theirs.load_state_dict(weights | {"final_logits_bias": theirs.final_logits_bias})
    return theirs.eval()


def test_bart_equals_bart_for_conditional_generation(corpus):
    system, ours, batch = session_of(corpus, "bart")
    theirs, pad_id = stock_bart(ours), system.tokenizer.pad_id
    expected = theirs(batch.ids, batch.ids != pad_id, decoder_input_ids=batch.original, labels=batch.labels)
    loss, ((logits, labels),) = mean_loss(system, ours, batch)
    assert_close((loss, logits), (expected.loss, expected.logits[batch.labels != IGNORE]))
    assert labels.tolist() == [token for row in batch.original.tolist() for token in row[1:] if token != pad_id]

    row = batch.ids[:1, batch.ids[0] != pad_id]
    greedy = theirs.generate(row, decoder_start_token_id=0, max_length=12, num_beams=1, forced_eos_token_id=None)
    assert torch.equal(ours.rebuild(row, system.tokenizer.sep_id, 12), greedy)


@pytest.mark.parametrize(("heads", "lengths"), [(4, [20, 1, 7]), (2, [110, 3]), (1, [12, 12])])
def test_convbert_on_a_padded_batch_equals_the_stock_model_on_each_row_alone(heads, lengths):
    ours = stirred(ConvEncoder(Config.of_size(f"L2-H32-A{heads}", 50)))
    theirs = transformers.ConvBertModel(transformers.ConvBertConfig(**sizes(ours.config), embedding_size=32)).eval()
    names = {"span_mix": "key_conv_attn_layer.depthwise", "span_key.weight": "key_conv_attn_layer.pointwise.weight"}
    names |= {"span_key": "key_conv_attn_layer", "span_value": "conv_out_layer", "kernel": "conv_kernel_layer"}
    weights, shapes = {}, {name: weight.shape for name, weight in theirs.state_dict().items()}
    for name, weight in as_bert(ours).items():
        name = next((name.replace(old, f"attention.self.{new}") for old, new in names.items() if old in name), name)
        weights[name] = weight.reshape(shapes[name])
    theirs.load_state_dict(weights)

    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(50, mask.shape)
    alone = [theirs(row[None, :length]).last_hidden_state[0] for row, length in zip(ids, lengths, strict=True)]
    assert_close(ours(ids, mask)[mask], torch.cat(alone))
    assert_close(ours(ids, mask, scored=mask), torch.cat(alone))


def test_the_distillation_loss_is_hintons():
    student, teacher = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0))
    p, q = (teacher / 3).softmax(1), (student / 3).softmax(1)
    assert_close(distill.soft_losses(student, teacher, 3), 9 * (p * (p / q).log()).sum(1))


def test_a_student_equal_to_its_teacher_has_no_loss_and_bad_teachers_are_refused(corpus, checkpoints):
    flags, teacher = "--objective distill --seq-len 32 --steps 1 --lr 1e-9 --precision fp32 --data", checkpoints["mlm"]
    run(export.main, teacher, "exported")
    run(train.main, flags, corpus, "--teacher exported --out same --init", teacher)
    assert log_of("same")[-1]["val_loss"] == pytest.approx(0, abs=1e-5)
    assert "another --teacher" in refused(train.main, flags, corpus, "--out same --init", teacher, "--teacher", teacher)
    assert "needs --teacher" in refused(train.main, flags, corpus)
    assert "no masked-LM head" in refused(train.main, flags, corpus, "--teacher", checkpoints["shuffle_random"])
    assert "another vocabulary" in refused(train.main, flags, "sample --teacher", teacher)
    assert "lower --seq-len" in refused(train.main, flags, corpus, "--seq-len 600 --teacher", teacher)
    assert "goes with --objective distill" in refused(train.main, "--objective mlm --teacher", teacher)


CASES = [f"--objective {name}" for name in ("stop_word", *SYSTEMS)] + [
    "--objective mlm --arch convbert",
    "--objective electra --recipe fast",
    "--objective bart --recipe fast --rows full --corruptions rotate delete mask",
]
QUICK_TUNING = "--seeds 1 --epochs 10 --lr 5e-3 --pooling mean"


@pytest.mark.parametrize("case", CASES)
def test_each_system_learns_resumes_bit_for_bit_and_fine_tunes(corpus, checkpoints, pets, capsys, case):
    flags = (SMALL, case, "--steps 12 --days 1 --data", corpus)
    if "distill" in case:
        flags += ("--teacher", checkpoints["mlm"])
    run(train.main, *flags, "--out whole --eval-every 5 --log-every 5")
    for extra in ("--exit-after 0.001s", "--exit-after 0.001s", ""):
        run(train.main, *flags, "--out parts", extra)
    assert_same_weights("whole/day1.pt", "parts/day1.pt")
    assert log_of("whole")[-1]["val_loss"] < log_of("whole")[0]["val_loss"]
    run(finetune.main, "--task custom --data pets --ckpt whole/day1.pt --out out", QUICK_TUNING)
    assert read_json("out/results.json")["tasks"]["custom"]["mean"] > 60  # of three classes
    assert ("only its encoder is fine-tuned" in capsys.readouterr().err) == ("bart" in case)


def test_two_ranks_and_micro_batches_give_one_ranks_weights(corpus, checkpoints):
    common = f"{SMALL} --steps 3 --dropout 0 --lr 1e-4 --data {corpus} --objective"
    cases = ["mlm_nsp", "electra --arch convbert", "bart", f"distill --teacher {checkpoints['mlm']}"]
    lines = [f"{common} {case} --micro-batch-size 3 --out two{i}".split() for i, case in enumerate(cases)]
    Path("all.py").write_text(  # one launch for all, each with a store of its own
        f"import os, sys; sys.path.insert(0, {str(ROOT)!r}); import torch.distributed as dist, train\n"
        "join = dist.init_process_group\n"
        f"for i, line in enumerate({lines}):\n"
        "    store, rank = dist.FileStore(f'store{i}', 2), int(os.environ['RANK'])\n"
        "    dist.init_process_group = lambda backend: join(backend, store=store, rank=rank, world_size=2)\n"
        "    train.main(line)\n"
    )
    on_ranks(2, script=Path("all.py"))
    for i, case in enumerate(cases):
        run(train.main, common, case, f"--out one{i}")
        assert_same_weights(f"one{i}/day5.pt", f"two{i}/day5.pt", 2e-5)
        for key in ("loss", "grad_norm", "val_loss"):
            assert log_of(f"one{i}")[-1][key] == pytest.approx(log_of(f"two{i}")[-1][key], rel=1e-4)
    assert {"val_pair_accuracy", "val_pair_recall"} <= log_of("two0")[-1].keys()
    assert load("two0/day5.pt")["architecture"]["segments"] == 2


@pytest.mark.parametrize("case", ["mlm_nsp --arch convbert", "electra --recipe fast", "bart"])
def test_the_systems_give_about_the_same_loss_in_bf16(corpus, case):
    for precision in ("fp32", "bf16"):
        run(train.main, SMALL, f"--objective {case} --steps 2 --precision {precision} --out {precision} --data", corpus)
    assert log_of("bf16")[-1]["val_loss"] == pytest.approx(log_of("fp32")[-1]["val_loss"], rel=0.05)


def test_the_docs_list_every_objective_and_encoder():
    page = (ROOT / "docs/objectives.md").read_text()
    assert all(f"`{name}`" in page for name in (*OBJECTIVES, *SYSTEMS, *ENCODERS))
