"""KAD's disease query network: a transformer decoder whose queries attend to image patches."""

import torch
from torch import Tensor, nn

HIDDEN_SIZE = 768
_HEAD_COUNT = 4
_HEAD_SIZE = 192
_FEEDFORWARD_SIZE = 1024
_LAYER_COUNT = 4


class ReorderedAttention(nn.Module):
    """Equivalent of `nn.MultiheadAttention` that is faster for few queries and many patches.

    The key projection is applied to the queries, since q . (W m) = (q W) . m, and the value
    projection is applied after the weighted sum. This avoids projecting the patches, which
    dominates the cost of the standard formulation.
    """

    def __init__(self) -> None:
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.empty(3 * HIDDEN_SIZE, HIDDEN_SIZE))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * HIDDEN_SIZE))
        self.out_proj = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)

    def forward(self, queries: Tensor, memory: Tensor) -> Tensor:
        """Attend from `queries` (N, K, 768) to `memory` (N, T, 768), returning (N, K, 768)."""
        query_weight, key_weight, value_weight = self.in_proj_weight.view(
            3, _HEAD_COUNT, _HEAD_SIZE, HIDDEN_SIZE
        )
        # The key bias adds a constant to all scores of a query, which the softmax cancels.
        query_bias, _, value_bias = self.in_proj_bias.view(3, _HEAD_COUNT, _HEAD_SIZE)
        head_queries = torch.einsum("nkw,hdw->nkhd", queries, query_weight) + query_bias
        memory_queries = torch.einsum("nkhd,hdw->nkhw", head_queries * _HEAD_SIZE**-0.5, key_weight)
        attention_weights = torch.einsum("nkhw,ntw->nkht", memory_queries, memory).softmax(dim=-1)
        context = torch.einsum("nkht,ntw->nkhw", attention_weights, memory)
        values = torch.einsum("nkhw,hdw->nkhd", context, value_weight) + value_bias
        output: Tensor = self.out_proj(values.flatten(2))
        return output


class QueryDecoderLayer(nn.Module):
    """Pre-norm decoder layer with self-attention, cross-attention and a feedforward block."""

    def __init__(self) -> None:
        super().__init__()
        self.self_attn = ReorderedAttention()
        self.multihead_attn = ReorderedAttention()
        self.linear1 = nn.Linear(HIDDEN_SIZE, _FEEDFORWARD_SIZE)
        self.linear2 = nn.Linear(_FEEDFORWARD_SIZE, HIDDEN_SIZE)
        self.norm1 = nn.LayerNorm(HIDDEN_SIZE)
        self.norm2 = nn.LayerNorm(HIDDEN_SIZE)
        self.norm3 = nn.LayerNorm(HIDDEN_SIZE)

    def forward(self, queries: Tensor, memory: Tensor) -> Tensor:
        normalized_queries = self.norm1(queries)
        queries = queries + self.self_attn(normalized_queries, normalized_queries)
        queries = queries + self.multihead_attn(self.norm2(queries), memory)
        output: Tensor = queries + self.linear2(self.linear1(self.norm3(queries)).relu_())
        return output


class QueryDecoder(nn.Module):
    """Transformer decoder with one LayerNorm shared by the patches, the queries and the output."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(QueryDecoderLayer() for _ in range(_LAYER_COUNT))
        self.norm = nn.LayerNorm(HIDDEN_SIZE)

    def forward(self, patches: Tensor, text_features: Tensor) -> Tensor:
        memory = self.norm(patches)
        queries = self.norm(text_features).expand(len(patches), -1, -1)
        for layer in self.layers:
            queries = layer(queries, memory)
        output: Tensor = self.norm(queries)
        return output


class QueryNetwork(nn.Module):
    """Classifier that maps patches (N, T, 768) and text features (K, 768) to logits (N, K, 2).

    On the last axis, index 0 means that the finding is absent and index 1 that it is present.
    """

    def __init__(self) -> None:
        super().__init__()
        self.logit_scale = nn.Parameter(torch.zeros(()))  # Present in checkpoints, but unused.
        self.decoder = QueryDecoder()
        self.decoder_norm = self.decoder.norm
        self.mlp_head = nn.Sequential(nn.Linear(HIDDEN_SIZE, 2))

    def forward(self, patches: Tensor, text_features: Tensor) -> Tensor:
        logits: Tensor = self.mlp_head(self.decoder(patches, text_features))
        return logits
