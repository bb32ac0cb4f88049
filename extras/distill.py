"""--objective distill: MLM whose targets are a teacher's probabilities, softened by a temperature."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data import Rows
from extras.system import MaskedBatch, Outputs, System, count_scored
from model import MaskedLM
from objectives import IGNORE
from support import checkpoint
from support.cli import UserError
from support.runtime import Runtime
from support.tokenizer import Tokenizer


def soft_loss_sum(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """T^2 KL(teacher || student) over tokens. The factor keeps the gradient's size as the temperature changes."""
    ours, theirs = (F.log_softmax(logits.float() / temperature, dim=-1) for logits in (student, teacher))
    return temperature**2 * F.kl_div(ours, theirs, reduction="sum", log_target=True)


class Distillation(System):
    """Distillation from a masked language model (Hinton et al. 2015)."""

    def check(self, rows: Rows) -> None:
        name = self.settings.teacher
        if not self.teacher:
            raise UserError("distill needs --teacher: an MLM checkpoint, or a Hugging Face folder or id")
        if not checkpoint.has_mlm_head(self.teacher):
            raise UserError(f"--teacher {name} has no masked-LM head")
        if Tokenizer(self.teacher["tokenizer"]).fingerprint() != self.tokenizer.fingerprint():
            raise UserError(f"--teacher has another vocabulary than the corpus: prepare it with --tokenizer {name}")
        if self.settings.seq_len > (limit := self.teacher_network.encoder.config.max_length):
            raise UserError(f"--teacher has {limit} positions: lower --seq-len to that")

    @cached_property
    def teacher_network(self) -> MaskedLM:
        """Kept outside the student, so that it is neither trained nor saved."""
        assert self.teacher
        network = MaskedLM(checkpoint.encoder_of(self.teacher))
        checkpoint.load_weights(network, self.teacher["model"])
        return network.eval().requires_grad_(False)

    def loss(
        self, network: nn.Module, part: MaskedBatch, whole: MaskedBatch, runtime: Runtime
    ) -> tuple[Tensor, Outputs]:
        ids, scored, size = runtime.send(part.ids), part.labels != IGNORE, self.tokenizer.size
        if self.teacher_network.bias.device != ids.device:
            self.teacher_network.to(ids.device)
        with torch.no_grad():
            targets = self.teacher_network(ids, part.mask, scored=scored)[:, :size]  # some pad their vocabulary
        logits = network(ids, part.mask, scored=scored)[:, :size]
        loss = soft_loss_sum(logits, targets, self.settings.temperature) / count_scored(whole.labels)
        return loss, [(logits, runtime.send(part.labels[scored]))]
