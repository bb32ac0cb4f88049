"""--arch electra (Clark et al. 2020): BERT's layers, with GELU in the classifier and maybe narrower embeddings.

It is there for published ELECTRA models. The objective of that name goes with any encoder.
"""

from dataclasses import asdict, dataclass

from torch import Tensor, nn

from model import Config, Encoder, Network, Packing, SequenceClassifier, initialise


@dataclass(frozen=True)
class ElectraConfig(Config):
    embedding: int = 0  # the embeddings' width, if it is not the hidden width


class ElectraEncoder(Encoder):
    config_type = ElectraConfig

    def __init__(self, config: Config) -> None:
        config = ElectraConfig(**asdict(config))
        super().__init__(config)
        self.project: nn.Module = nn.Identity()
        if width := config.embedding:
            self.tokens = nn.Embedding(config.vocab_size, width)
            self.positions = nn.Embedding(config.positions, width)
            self.segments = nn.Embedding(config.segments, width)
            self.norm = nn.LayerNorm(width, config.norm_eps)
            self.project = nn.Linear(width, config.hidden)
            initialise(self)

    def embed(self, ids: Tensor, packing: Packing, segments: Tensor | None = None) -> Tensor:
        return self.project(super().embed(ids, packing, segments))

    def sequence_classifier(self, outputs: int, pooling: str) -> Network:
        return SequenceClassifier(self, outputs, pooling, "gelu")
