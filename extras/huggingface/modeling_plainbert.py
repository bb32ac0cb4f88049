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
DEFAULTS = {  # plainbert's size tiny, under BERT's names
    "vocab_size": 8192,
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "intermediate_size": 512,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "hidden_dropout_prob": 0.0,
    "layer_norm_eps": 1e-5,
    "initializer_range": 0.02,
    "classifier_pooling": "mean",
    "tie_word_embeddings": True,
}


class PlainBertConfig(PretrainedConfig):
    model_type = "plainbert"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**DEFAULTS | settings)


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

    def forward(self, x: Tensor, is_real: Tensor, positions: Tensor, wants_weights: bool) -> tuple[Tensor, Any]:
        """The new states, and the attention's weights (B, A, T, T) if they are wanted."""
        image = (self.mix_norm(x) * is_real[..., None]).transpose(1, 2)[:, :, None]  # (B, H, 1, T), zero on padding
        x = x + self.dropout(self.mix(image)[:, :, 0].transpose(1, 2))

        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = rotate(q, positions), rotate(k, positions)
        seen = is_real[:, None, None, :]
        weights = None
        if wants_weights:
            scores = q @ k.transpose(2, 3) / q.size(3) ** 0.5
            weights = self.dropout(scores.masked_fill(~seen, torch.finfo(scores.dtype).min).softmax(3))
            context = weights @ v
        else:
            context = F.scaled_dot_product_attention(q, k, v, seen, self.dropout.p if self.training else 0.0)
        x = x + self.dropout(self.attention_out(context.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.feed_forward_norm(x))))), weights


class Pretrained(PreTrainedModel):
    config_class = PlainBertConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Layer"]

    def _init_weights(self, module: nn.Module) -> None:
        """For weights that the folder lacks. transformers keeps these functions from touching what it has loaded."""
        if isinstance(module, (nn.Linear, nn.Embedding, nn.Conv2d)):
            nn.init.normal_(module.weight, std=self.config.initializer_range)
        if isinstance(module, nn.LayerNorm):
            nn.init.ones_(module.weight)
        if isinstance(module, (nn.Linear, nn.LayerNorm)):
            nn.init.zeros_(module.bias)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.base_model.tokens

    def set_input_embeddings(self, tokens: nn.Embedding) -> None:
        self.base_model.tokens = tokens

    def in_form(self, output: Any, return_dict: bool | None) -> Any:
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


class PlainBertModel(Pretrained):
    def __init__(self, config: PlainBertConfig) -> None:
        super().__init__(config)
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.segments = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.final_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.gradient_checkpointing = False
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **unused: Any,
    ) -> outputs.BaseModelOutput:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give either input_ids or inputs_embeds")
        x = self.tokens(input_ids) if inputs_embeds is None else inputs_embeds
        is_real = (x.new_ones(x.shape[:2]) if attention_mask is None else attention_mask).bool()
        segments = torch.zeros_like(is_real, dtype=torch.long) if token_type_ids is None else token_type_ids
        positions = is_real.cumsum(1) - 1 if position_ids is None else position_ids
        wants_weights = self.config.output_attentions if output_attentions is None else output_attentions
        wants_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states

        states = [self.dropout(self.norm(x + self.segments(segments)))]
        attentions = []
        for layer in self.layers:
            arguments = (states[-1], is_real, positions, wants_weights)
            if self.gradient_checkpointing and self.training:
                x, weights = self._gradient_checkpointing_func(layer.__call__, *arguments)
            else:
                x, weights = layer(*arguments)
            states.append(x)
            attentions.append(weights)
        states[-1] = self.final_norm(states[-1])
        details = (tuple(states) if wants_states else None, tuple(attentions) if wants_weights else None)
        return self.in_form(outputs.BaseModelOutput(states[-1], *details), return_dict)


# The heads. transformers' Trainer and pipelines read the names of `forward`'s arguments, so each spells them out.


class PlainBertForMaskedLM(Pretrained):
    _tied_weights_keys = {"decoder.weight": "model.tokens.weight"}

    def __init__(self, config: PlainBertConfig) -> None:
        super().__init__(config)
        self.model = PlainBertModel(config)
        self.transform = nn.Linear(config.hidden_size, config.hidden_size)
        self.transform_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def get_output_embeddings(self) -> nn.Linear:
        return self.decoder

    def set_output_embeddings(self, decoder: nn.Linear) -> None:
        self.decoder = decoder

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> outputs.MaskedLMOutput:
        inputs = (input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        encoded = self.model(*inputs, output_attentions, output_hidden_states, return_dict=True)
        logits = self.decoder(self.transform_norm(F.gelu(self.transform(encoded.last_hidden_state))))
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return self.in_form(outputs.MaskedLMOutput(loss, logits, *details_of(encoded)), return_dict)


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
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> outputs.SequenceClassifierOutput:
        inputs = (input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        encoded = self.model(*inputs, output_attentions, output_hidden_states, return_dict=True)
        states = encoded.last_hidden_state
        counted = (states.new_ones(states.shape[:2]) if attention_mask is None else attention_mask).bool()
        if self.config.classifier_pooling == "cls":
            counted = counted & (counted.cumsum(1) == 1)
        pooled = (states * counted[..., None]).sum(1) / counted.sum(1, keepdim=True)
        logits = self.classifier(self.dropout(self.pre_classifier(pooled).tanh()))
        loss = None if labels is None else self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return self.in_form(outputs.SequenceClassifierOutput(loss, logits, *details_of(encoded)), return_dict)


class PlainBertForTokenClassification(Pretrained):
    def __init__(self, config: PlainBertConfig) -> None:
        super().__init__(config)
        self.model = PlainBertModel(config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> outputs.TokenClassifierOutput:
        inputs = (input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        encoded = self.model(*inputs, output_attentions, output_hidden_states, return_dict=True)
        logits = self.classifier(self.dropout(encoded.last_hidden_state))
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return self.in_form(outputs.TokenClassifierOutput(loss, logits, *details_of(encoded)), return_dict)


class PlainBertForQuestionAnswering(Pretrained):
    def __init__(self, config: PlainBertConfig) -> None:
        super().__init__(config)
        self.model = PlainBertModel(config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> outputs.QuestionAnsweringModelOutput:
        inputs = (input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        encoded = self.model(*inputs, output_attentions, output_hidden_states, return_dict=True)
        start, end = self.qa_outputs(self.dropout(encoded.last_hidden_state)).unbind(2)
        loss = None if start_positions is None else self.loss_function(start, end, start_positions, end_positions)
        return self.in_form(outputs.QuestionAnsweringModelOutput(loss, start, end, *details_of(encoded)), return_dict)


def details_of(encoded: outputs.BaseModelOutput) -> tuple[Any, Any]:
    return encoded.hidden_states, encoded.attentions
