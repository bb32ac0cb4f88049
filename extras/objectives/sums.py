"""--objective a+b+c: one pass over one sequence, a head for each part, and the weighted sum of their mean losses.

`repeated` or a user's objective on its own is a sum of one. Every label is true of the sequence that the model sees:

- The parts corrupt in turn. Each is shown a mask wherever an earlier one changed a token, so it leaves that alone.
- A label is dropped where a later part changes the token.
- Parts that corrupt nothing come last, and are shown the finished sequence.

Shapes are as in model.py, with P for the parts.
"""

from functools import cached_property, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from data import Rows
from extras.objectives import parts
from extras.objectives.base import Heads, Outputs, System, moving_rate
from model import Encoder, MaskedLM, Network, Packing, TokenClassifier
from objectives import IGNORE, Objective, Vocabulary, loss_sum
from support.cli import UserError
from train import Batch, Scored, count_scored, with_head


class SumMicroBatch(NamedTuple):
    ids: Tensor
    packing: Packing
    scored: Scored  # by any part; these labels mean nothing
    by_part: list[Scored]  # each token by its index among those


def head_alone(encoder: Encoder, objective: Objective) -> TokenClassifier | MaskedLM:
    """The objective's usual network, but with the encoder as a plain attribute, so that it is stored only once."""
    head = with_head(encoder, objective)
    del head.encoder
    vars(head)["encoder"] = encoder
    return head


class Sum(System):
    """A sum of objectives, each with a head of its own."""

    below_last: Tensor  # (N, H), of the latest forward pass

    @cached_property
    def objectives(self) -> dict[str, Objective]:
        return {part.name: parts.load(part) for part in parts.split(self.settings.objective)}

    @property
    def heads(self) -> Heads:
        is_alone = len(self.objectives) == 1
        return {"" if is_alone else f"{name}_": tuple(one.classes) for name, one in self.objectives.items()}

    @property
    def weights(self) -> dict[str, float]:
        weights = self.settings.loss_weights or [1.0 for _ in self.objectives]
        return dict(zip(self.objectives, weights, strict=True))

    def check(self, sequences: Rows) -> None:
        numbers = sequences.for_step(0, self.settings.batch_size, self.settings.seed) if len(sequences) else []
        if numbers:
            self.check_rules(torch.from_numpy(sequences.batch(numbers)))

    def check_rules(self, ids: Tensor) -> None:
        for name, file in parts.split(self.settings.objective):
            if file is None:
                continue
            try:
                rule = parts.broken_rule(partial(self.apply, name), len(self.objectives[name].classes), ids, self.vocab)
            except Exception as error:  # a user's code
                raise UserError(f"{file}:{name} failed on its first batch: {parts.describe(error, file)}") from None
            if rule:
                raise UserError(f"{file}:{name} breaks the rule on {rule}")

    # The corruption.

    def apply(
        self, name: str, ids: Tensor, vocab: Vocabulary, rng: Generator, progress: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        objective = self.objectives[name]
        first_rate = self.settings.rate or parts.default_rate(objective)
        if first_rate is None or not parts.takes_rate(objective):
            return objective.corrupt(ids, vocab, rng)
        return objective.corrupt(ids, vocab, rng, moving_rate(self.settings, first_rate, progress))

    @cached_property
    def corrupting(self) -> list[str]:
        """The parts that change something in made-up sequences, whose ids are as unevenly frequent as words are."""
        if len(self.objectives) == 1:  # it makes no difference
            return []
        rng = Generator().manual_seed(0)
        ranks = len(self.vocab.text_ids) ** torch.rand(128, 128, generator=rng)
        ids = self.vocab.text_ids[ranks.long() - 1]
        ids[:, 0] = self.tokenizer.cls_id
        ids[:, -1] = self.tokenizer.sep_id
        return [name for name, one in self.objectives.items() if changes(one, ids, self.vocab, rng)]

    def corrupt(self, ids: Tensor, rng: Generator, progress: float = 0.0) -> tuple[Tensor, Tensor]:
        """Labels are (B, T, P), and are all floats if a part predicts a number."""
        seen = ids
        labels: dict[str, Tensor] = {}
        for name in sorted(self.objectives, key=lambda name: name not in self.corrupting):
            shown = seen.masked_fill(seen != ids, self.vocab.mask_id) if name in self.corrupting else seen
            corrupted, own_labels = self.apply(name, shown, self.vocab, rng, progress)
            changed = corrupted != shown
            labels = {earlier: theirs.masked_fill(changed, IGNORE) for earlier, theirs in labels.items()}
            if own_labels.is_floating_point():
                if own_labels.isinf().any():
                    raise UserError(f"{name} gave an infinite label, such as the log of a count of 0")
                own_labels = own_labels.float().nan_to_num(IGNORE)
            labels[name] = own_labels
            seen = torch.where(changed, corrupted, seen)
        return seen, torch.stack([labels[name] for name in self.objectives], dim=2)

    # The network and the loss.

    @cached_property
    def masked_lm(self) -> str | None:
        """The part whose head is stored as MLM's is, so that it can be exported and be a teacher."""
        over_vocabulary = [name for name, one in self.objectives.items() if not one.classes]
        return "mlm" if "mlm" in over_vocabulary else next(iter(over_vocabulary), None)

    def network(self, encoder: Encoder) -> Network:
        network = MaskedLM(encoder) if self.masked_lm else Network(encoder)
        heads = [head_alone(encoder, one) for name, one in self.objectives.items() if name != self.masked_lm]
        network.add_module("heads", nn.ModuleList(heads))
        if self.matches_early(encoder):
            encoder.layers[-1].register_forward_pre_hook(lambda _, inputs: setattr(self, "below_last", inputs[0]))
        return network

    def matches_early(self, encoder: Encoder) -> bool:
        """Whether the head of `repeated` reads what goes into the last layer, as it does in a run that starts short.

        Left to chance, the matching of tokens may fall to the last layer. No layer can then use it, as SQuAD needs.
        """
        is_one_of_several = "repeated" in self.objectives and len(self.objectives) > 1  # the others train that layer
        return is_one_of_several and len(encoder.layers) > 1 and self.settings.short_steps > 0

    def counts(self, batch: Batch) -> list[int]:
        return [count_scored(labels) for labels in batch.labels.unbind(2)]

    def pack(self, batch: Batch) -> SumMicroBatch:
        is_scored = batch.mask & (batch.labels != IGNORE).any(2)  # (B, T)
        scored = Scored.of(torch.where(is_scored, 0, IGNORE), batch.mask)
        by_part = []
        for objective, labels in zip(self.objectives.values(), batch.labels.unbind(2), strict=True):
            by_part.append(Scored.of(labels if len(objective.classes) == 1 else labels.long(), is_scored))
        return SumMicroBatch(batch.ids, Packing.of(batch.mask), scored, by_part)

    def loss_sums(self, network: Network, micro: SumMicroBatch) -> tuple[list[Tensor], Outputs]:
        hidden = network.encoder(micro.ids, micro.packing, scored=micro.scored.tokens)  # (S, H)
        heads = network.get_submodule("heads").children()
        sums = []
        outputs = []
        for (name, objective), scored in zip(self.objectives.items(), micro.by_part, strict=True):
            x = hidden.index_select(0, scored.tokens)
            if name == "repeated" and self.matches_early(network.encoder):
                x = F.layer_norm(self.below_last.index_select(0, micro.scored.tokens[scored.tokens]), x.shape[1:])
            own = network if name == self.masked_lm else next(heads)
            assert isinstance(own, MaskedLM | TokenClassifier)
            outputs.append((own.wide_head(x) if isinstance(own, MaskedLM) else own.head(x), scored.labels))
            sums.append(self.weights[name] * loss_sum(*outputs[-1], is_number=len(objective.classes) == 1))
        return sums, outputs


def changes(objective: Objective, ids: Tensor, vocab: Vocabulary, rng: Generator) -> bool:
    """At a fixed rate, so that the answer does not depend on --rate."""
    rate = [min(0.3, objective.max_rate)] if parts.takes_rate(objective) else []
    corrupted, _ = objective.corrupt(ids, vocab, rng, *rate)
    return not corrupted.equal(ids)
