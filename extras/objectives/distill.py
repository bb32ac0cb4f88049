"""--objective distill: MLM whose targets are a teacher's probabilities, softened by a temperature."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Rows
from extras import checkpoints
from extras.objectives.base import Outputs, System
from model import MaskedLM, Network
from objectives import IGNORE
from support import checkpoint
from support.cli import UserError
from support.tokenizer import Tokenizer
from train import MicroBatch


def soft_losses(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """T^2 KL(teacher || student) for each token. The factor keeps the gradient's size at any temperature."""
    ours, theirs = (F.log_softmax(logits.float() / temperature, dim=-1) for logits in (student, teacher))
    return temperature**2 * F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)


class Distillation(System):
    """Distillation from a masked language model (Hinton et al. 2015)."""

    def check(self, sequences: Rows) -> None:
        name = self.settings.teacher
        if not self.teacher:
            raise UserError("distill needs --teacher: an MLM checkpoint, or a Hugging Face folder or id")
        if not checkpoints.has_mlm_head(self.teacher):
            raise UserError(f"--teacher {name} has no masked-LM head")
        if Tokenizer(self.teacher.tokenizer).fingerprint() != self.tokenizer.fingerprint():
            raise UserError(f"--teacher has another vocabulary than the corpus: prepare it with --tokenizer {name}")
        if self.settings.seq_len > (limit := self.teacher_network.encoder.config.max_length):
            raise UserError(f"--teacher has {limit} positions: lower --seq-len to that")

    @cached_property
    def teacher_network(self) -> MaskedLM:
        """Kept outside the student, so that it is neither trained nor saved."""
        assert self.teacher
        network = MaskedLM(checkpoints.encoder_of(self.teacher))
        return checkpoint.load_weights(network, self.teacher.weights).eval().requires_grad_(False)

    def loss_sums(self, network: Network, micro: MicroBatch) -> tuple[list[Tensor], Outputs]:
        ids, packing, scored = micro
        size = self.tokenizer.size  # both may have more logits
        if self.teacher_network.bias.device != ids.device:
            self.teacher_network.to(ids.device)
        with torch.no_grad():
            targets = self.teacher_network(ids, packing, scored=scored.tokens)[:, :size]
        logits = network(ids, packing, scored=scored.tokens)[:, :size]
        losses = soft_losses(logits, targets, self.settings.temperature)
        return [(losses * (scored.labels != IGNORE)).sum()], [(logits, scored.labels)]
