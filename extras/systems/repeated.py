"""--objective repeated: the simplest form of predicting term frequency, which Aroca-Ouellette and Rudzicz (2020)
found to help beside MLM. It teaches a model to match equal tokens, as tasks on pairs of sentences need."""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from objectives import IGNORE, Objective, Vocabulary


def repeated(ids: Tensor, vocab: Vocabulary, rng: Generator) -> tuple[Tensor, Tensor]:
    """Repeated Token Detection: nothing is corrupted. Does this token stand elsewhere in the row?

    the cat saw the dog; labels: 1 0 0 1 0
    """
    ordered, places = ids.sort(dim=1)
    is_like_next = ordered[:, :-1] == ordered[:, 1:]
    has_twin = F.pad(is_like_next, (0, 1)) | F.pad(is_like_next, (1, 0))
    labels = torch.empty_like(ids).scatter(1, places, has_twin.long())
    return ids, labels.masked_fill(~vocab.is_text[ids], IGNORE)


REPEATED = Objective(repeated, ("single", "repeated"), lr_base=5e-5, lr=5e-5)
