"""An exported `modern` does what a user of transformers expects of any encoder."""

import math

import pytest
import tokenizers
import torch
import transformers
from helpers import PATTERNS, SMALL, run

import train
from extras import checkpoints as models
from tools import export

HEADS = ["MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering"]


@pytest.fixture(scope="module")
def folder(corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("modern")
    run(train.main, SMALL, "--objective mlm --recipe fast --lr 1e-2 --steps 5 --days 1 --data", corpus, "--out", root)
    run(export.main, root / "day1.pt", root / "exported")
    return root / "exported"


def load(folder, head="MaskedLM", **options):
    return getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder, trust_remote_code=True, **options)


@pytest.fixture
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


@pytest.fixture
def inputs(tokenizer):
    return dict(tokenizer(PATTERNS, padding=True, return_tensors="pt"))


def targets(head, inputs):
    classes = torch.tensor([0, 1, 1, 0])
    if head == "QuestionAnswering":
        return {"start_positions": classes, "end_positions": classes + 1}
    by_head = {"MaskedLM": inputs["input_ids"], "TokenClassification": inputs["input_ids"] % 2}
    return {"labels": by_head.get(head, classes)}


def assert_learns(network, batch):
    optimizer = torch.optim.Adam([weight for weight in network.parameters() if weight.requires_grad], 1e-2)
    losses = []
    for _ in range(15):
        losses.append(network.train()(**batch).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]


def test_it_takes_new_tokens_goes_on_with_mlm_and_comes_back(folder, tokenizer, inputs):
    network = load(folder)
    before = network(**inputs).logits.detach()
    tokenizer.add_tokens(["zebra"])
    network.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)
    torch.testing.assert_close(network(**inputs).logits[..., : before.size(2)], before)

    batch = dict(tokenizer(["the zebra had 12 kittens"], return_tensors="pt"))
    assert len(tokenizer) - 1 in batch["input_ids"]
    assert_learns(network, batch | {"labels": batch["input_ids"]})
    network.save_pretrained("again")
    tokenizer.save_pretrained("again")
    torch.testing.assert_close(load("again")(**batch).logits, network.eval()(**batch).logits)
    ours = models.load("again").weights
    assert ours["bias"].equal(network.decoder.bias) and ours["encoder.tokens.weight"].equal(network.decoder.weight)


@pytest.mark.parametrize(
    ("head", "task"), list(zip(HEADS, [None, "SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"], strict=True))
)
def test_it_trains_with_lora(folder, inputs, head, task):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(task_type=task, target_modules=["qkv", "up", "down"])
    network = peft.get_peft_model(load(folder, head), config)
    assert_learns(network, inputs | targets(head, inputs))
    trained = network.eval()(**inputs)[0]
    torch.testing.assert_close(network.merge_and_unload()(**inputs)[0], trained, atol=1e-4, rtol=0)


def test_fresh_weights_start_at_the_loss_of_a_guess(folder, inputs):
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    networks = [
        transformers.AutoModelForMaskedLM.from_config(config, trust_remote_code=True),
        load(folder, vocab_size=500, ignore_mismatched_sizes=True),
    ]
    networks.append(type(networks[0])(type(config)()))
    for network in networks:
        assert network.get_input_embeddings().weight.std().item() == pytest.approx(0.02, rel=0.1)
        loss = network(**inputs, labels=inputs["input_ids"]).loss.item()
        assert loss == pytest.approx(math.log(network.config.vocab_size), abs=0.5)


@pytest.mark.parametrize("head", HEADS)
def test_the_usual_arguments_give_the_same_outputs(folder, inputs, head):
    network = load(folder, head, attn_implementation="sdpa")
    expected = network(**inputs)[0]
    embedded = inputs | {"input_ids": None, "inputs_embeds": network.get_input_embeddings()(inputs["input_ids"])}
    detailed = network(**inputs, output_attentions=True, output_hidden_states=True)
    as_tuple = network(**inputs, return_dict=False)
    for output in (network(**embedded), detailed, as_tuple):
        torch.testing.assert_close(output[0], expected)
    assert type(as_tuple) is tuple and (len(detailed.attentions), len(detailed.hidden_states)) == (2, 3)


def test_gradient_checkpointing_gives_the_same_gradients(folder, inputs):
    plain, saving = load(folder).train(), load(folder).train()
    saving.gradient_checkpointing_enable()
    passes = []
    saving.model.layers[0].qkv.register_forward_hook(lambda *arguments: passes.append(None))
    for network in (plain, saving):
        network(**inputs, labels=inputs["input_ids"]).loss.backward()
    torch.testing.assert_close(*([weight.grad for weight in network.parameters()] for network in (plain, saving)))
    assert len(passes) == 2


def test_the_bare_tokenizer_cuts_a_text_where_training_did(folder, tokenizer):
    text = "the cat " * 100
    assert len(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text)) == 32
    assert len(tokenizer(text)["input_ids"]) > 200  # transformers cuts only when it is told to
