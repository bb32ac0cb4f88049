"""plainbert's `modern` encoder and its heads, for transformers. An export carries a copy of this file.

It is BERT with LayerNorm before each block, rotary positions, and a convolution over five tokens in each layer.
It needs torch and transformers alone: AutoModel.from_pretrained(folder, trust_remote_code=True).

Shapes: B sequences, T tokens, H hidden, A heads, D = H / A.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers import modeling_outputs as outputs

WIDTH = 5  # tokens under the convolution
ROTARY_BASE = 10_000


class PlainBertConfig(PretrainedConfig):
    """Its settings are those of config.json, under BERT's names."""

    model_type = "plainbert"


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """In (B, A, T, D), turn each pair of dimensions (i, i + D / 2) by its angle. If D is odd, the last stays."""
    pairs = x.size(3) // 2
    frequencies = ROTARY_BASE ** -(torch.arange(pairs, device=x.device) / pairs)
    angles = positions[:, None, :, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=3)


class Layer(nn.Module):
    def __init__(self, config: PlainBertConfig) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.heads = config.num_attention_heads
        self.mix_norm = nn.LayerNorm(hidden, config.layer_norm_eps)
        self.mix = nn.Conv2d(hidden, hidden, (1, WIDTH), padding=(0, WIDTH // 2), groups=hidden, bias=False)
        self.attention_norm = nn.LayerNorm(hidden, config.layer_norm_eps)
        self.qkv = nn.Linear(hidden, 3 * hidden)
        self.attention_out = nn.Linear(hidden, hidden)
        self.feed_forward_norm = nn.LayerNorm(hidden, config.layer_norm_eps)
        self.up = nn.Linear(hidden, config.intermediate_size)
        self.down = nn.Linear(config.intermediate_size, hidden)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, x: Tensor, is_real: Tensor, positions: Tensor) -> Tensor:
        image = (self.mix_norm(x) * is_real[..., None]).transpose(1, 2)[:, :, None]  # (B, H, 1, T), zero on padding
        x = x + self.dropout(self.mix(image)[:, :, 0].transpose(1, 2))

        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        rate = self.dropout.p if self.training else 0.0
        seen = is_real[:, None, None, :]
        context = F.scaled_dot_product_attention(rotate(q, positions), rotate(k, positions), v, seen, rate)
        x = x + self.dropout(self.attention_out(context.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.feed_forward_norm(x)))))


class Pretrained(PreTrainedModel):
    config_class = PlainBertConfig
    base_model_prefix = "model"

    def _init_weights(self, module: nn.Module) -> None:
        """For a head that the folder lacks. transformers keeps these functions from touching what it has loaded."""
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.02)
            nn.init.zeros_(module.bias)
        elif isinstance(module, nn.LayerNorm):
            nn.init.ones_(module.weight)
            nn.init.zeros_(module.bias)
        elif isinstance(module, PlainBertForMaskedLM):
            nn.init.zeros_(module.bias)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.base_model.tokens

    def set_input_embeddings(self, tokens: nn.Embedding) -> None:
        self.base_model.tokens = tokens


class PlainBertModel(Pretrained):
    def __init__(self, config: PlainBertConfig) -> None:
        super().__init__(config)
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.segments = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.final_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **unused: Any,
    ) -> outputs.BaseModelOutput:
        is_real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        segments = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        states = [self.dropout(self.norm(self.tokens(input_ids) + self.segments(segments)))]
        for layer in self.layers:
            states.append(layer(states[-1], is_real, positions=is_real.cumsum(1) - 1))
        states[-1] = self.final_norm(states[-1])
        wants_all = output_hidden_states or self.config.output_hidden_states
        return outputs.BaseModelOutput(states[-1], tuple(states) if wants_all else None)


# The heads. transformers' Trainer and pipelines read the names of `forward`'s arguments, so each spells them out.


class PlainBertForMaskedLM(Pretrained):
    def __init__(self, config: PlainBertConfig) -> None:
        super().__init__(config)
        self.model = PlainBertModel(config)
        self.transform = nn.Linear(config.hidden_size, config.hidden_size)
        self.transform_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> outputs.MaskedLMOutput:
        encoded = self.model(input_ids, attention_mask, token_type_ids, output_hidden_states)
        x = self.transform_norm(F.gelu(self.transform(encoded.last_hidden_state)))
        logits = F.linear(x, self.model.tokens.weight, self.bias)
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return outputs.MaskedLMOutput(loss, logits, encoded.hidden_states)


class PlainBertForSequenceClassification(Pretrained):
    def __init__(self, config: PlainBertConfig) -> None:
        super().__init__(config)
        self.model = PlainBertModel(config)
        self.pre_classifier = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> outputs.SequenceClassifierOutput:
        encoded = self.model(input_ids, attention_mask, token_type_ids, output_hidden_states)
        counted = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        if self.config.classifier_pooling == "cls":
            counted = counted & (counted.cumsum(1) == 1)
        pooled = (encoded.last_hidden_state * counted[..., None]).sum(1) / counted.sum(1, keepdim=True)
        logits = self.classifier(self.dropout(self.pre_classifier(pooled).tanh()))
        loss = None if labels is None else self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return outputs.SequenceClassifierOutput(loss, logits, encoded.hidden_states)


class PlainBertForTokenClassification(Pretrained):
    def __init__(self, config: PlainBertConfig) -> None:
        super().__init__(config)
        self.model = PlainBertModel(config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> outputs.TokenClassifierOutput:
        encoded = self.model(input_ids, attention_mask, token_type_ids, output_hidden_states)
        logits = self.classifier(self.dropout(encoded.last_hidden_state))
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return outputs.TokenClassifierOutput(loss, logits, encoded.hidden_states)


class PlainBertForQuestionAnswering(Pretrained):
    def __init__(self, config: PlainBertConfig) -> None:
        super().__init__(config)
        self.model = PlainBertModel(config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> outputs.QuestionAnsweringModelOutput:
        encoded = self.model(input_ids, attention_mask, token_type_ids, output_hidden_states)
        start, end = self.qa_outputs(self.dropout(encoded.last_hidden_state)).unbind(2)
        loss = None if start_positions is None else self.loss_function(start, end, start_positions, end_positions)
        return outputs.QuestionAnsweringModelOutput(loss, start, end, encoded.hidden_states)
