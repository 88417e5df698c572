"""Reference training loops that follow the authors' code: both encoders run at every step.

Prompts are padded to full length. The loops share only the caller's batches with the plugin.
"""

import copy
import math
import re

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

CONTEXT_TEXT = "a photo of a"
CONTEXT_TOKEN_COUNT = 4
LORA_RANK = 2


def normalize_rows(vectors):
    return vectors / vectors.norm(dim=-1, keepdim=True)


class ReferenceTrainer:
    """A frozen copy of a `DualEncoder`, with one training loop per family of methods."""

    def __init__(self, model, class_names, pixels, labels):
        self.model = model
        self.pixels = pixels
        self.labels = torch.as_tensor(labels)
        self.module = copy.deepcopy(model.module).requires_grad_(False)
        self.logit_scale = self.module.logit_scale.exp().item()
        self.prompt_ids = model.tokenize([f"{CONTEXT_TEXT} {name}." for name in class_names])

    def embed_tokens(self, token_ids):
        return self.module.get_submodule(self.model.embedding_name)(token_ids)

    def encode_images(self, indices):
        return normalize_rows(self.model.encode_images(self.module, self.pixels[indices]))

    def encode_texts(self, texts):
        token_ids = self.model.tokenize(list(texts))
        embeddings = self.embed_tokens(token_ids)
        return normalize_rows(self.model.encode_embeddings(self.module, embeddings, token_ids))

    def compute_head(self, context=None):
        """Return the class prompts' features, with `context` replacing their first embeddings."""
        embeddings = self.embed_tokens(self.prompt_ids)
        if context is not None:
            prefix = embeddings[:, : self.model.context_offset]
            suffix = embeddings[:, self.model.context_offset + CONTEXT_TOKEN_COUNT :]
            embeddings = torch.cat([prefix, context.expand(len(embeddings), -1, -1), suffix], 1)
        features = self.model.encode_embeddings(self.module, embeddings, self.prompt_ids)
        return normalize_rows(features)

    def compute_logits(self, indices, context=None):
        head = self.compute_head(context)
        return self.logit_scale * self.encode_images(indices) @ head.T

    def train_prompts(self, method_name, batches, epoch_count, prompt_pools=()):
        """Train on `batches`, which span `epoch_count` epochs, and return the context vectors."""
        offset = self.model.context_offset
        context = self.embed_tokens(self.prompt_ids)[0, offset : offset + CONTEXT_TOKEN_COUNT]
        context = context.clone().requires_grad_()
        base_lr = 0.0025 if method_name == "biomedcoop" else 0.002
        # Large embeddings receive the same relative updates as embeddings of CLIP's scale.
        lr_scale = (context.std().item() / 0.02) ** 2 if context.std() > 0.08 else 1
        optimizer = torch.optim.SGD([context], base_lr, momentum=0.9, weight_decay=5e-4 / lr_scale)
        if method_name != "coop":
            pool_features = torch.stack([self.encode_texts(pool) for pool in prompt_pools])
            zero_shot_head = normalize_rows(pool_features.mean(1))
        for step, indices in enumerate(batches):
            epoch = step // (len(batches) // epoch_count)
            annealed_lr = base_lr * (1 + math.cos(math.pi * (epoch - 1) / epoch_count)) / 2
            optimizer.param_groups[0]["lr"] = lr_scale * (annealed_lr if epoch else 1e-5)
            image_features = self.logit_scale * self.encode_images(indices)
            head = self.compute_head(context)
            logits = image_features @ head.T
            loss = functional.cross_entropy(logits, self.labels[indices])
            if method_name == "kgcoop":
                loss = loss + 4 * (head - zero_shot_head).square().sum(1).mean()
            if method_name == "biomedcoop":
                loss = loss + 0.75 * (head - zero_shot_head).square().mean()
                divergence = compute_teacher_divergence(logits, image_features, pool_features)
                loss = loss + 0.75 * divergence
            optimizer.zero_grad()
            if method_name == "prograd":
                soft_targets = (image_features @ zero_shot_head.T).softmax(1)
                distillation_loss = -(soft_targets * logits.log_softmax(1)).sum(1).mean()
                distillation_loss.backward(retain_graph=True)
                teacher_direction = context.grad / context.grad.norm()
                optimizer.zero_grad()
            loss.backward()
            if method_name == "prograd":
                dot_product = (context.grad * teacher_direction).sum()
                if dot_product < 0:
                    context.grad -= dot_product * teacher_direction
            optimizer.step()
        return context.detach()

    def train_encoders(self, parameters, batches, fork_rng):
        """Train `parameters` on `batches`. `fork_rng(step)` seeds the dropout of a step."""
        optimizer = torch.optim.AdamW(
            [parameter.requires_grad_() for parameter in parameters], 2e-4
        )
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches), 1e-6)
        for step, indices in enumerate(batches):
            with fork_rng(step):
                logits = self.compute_logits(indices)
            optimizer.zero_grad()
            functional.cross_entropy(logits, self.labels[indices]).backward()
            optimizer.step()
            scheduler.step()
        self.module.eval()

    def get_layer_norm_parameters(self):
        layers = (layer for layer in self.module.modules() if isinstance(layer, nn.LayerNorm))
        return [parameter for layer in layers for parameter in layer.parameters()]

    def add_lora(self, initial_lora_a, dropout):
        """Add LoRA layers, and return their parameters.

        The keys of `initial_lora_a` start with the name of the layer that each matrix adapts.
        """
        lora_layers = []
        for name, layer in list(self.module.named_modules()):
            a_matrices = [
                matrix for key, matrix in initial_lora_a.items() if key.startswith(f"{name}.")
            ]
            if re.search(r"\.\d\..*(_proj|query|key|value|qkv)$", name) and a_matrices:
                lora_layers.append(LoraLinear(layer, a_matrices, dropout))
                self.module.set_submodule(name, lora_layers[-1])
            elif re.search(r"\.\d\.", name) and hasattr(layer, "in_proj_weight"):
                lora_layers.append(LoraParametrization(None, a_matrices, dropout=0))
                parametrize.register_parametrization(layer, "in_proj_weight", lora_layers[-1])
        return [parameter for layer in lora_layers for parameter in (*layer.lora_a, *layer.lora_b)]

    def train_last_block(self, image_batches, prompt_pools, text_batches):
        """Train the last image block and a cross-modal head, and return the scaled head."""
        pool_features = [self.encode_texts(pool) for pool in prompt_pools]
        text_features = torch.cat(pool_features)
        text_labels = torch.tensor([k for k, pool in enumerate(prompt_pools) for _ in pool])
        head = normalize_rows(torch.stack([features.mean(0) for features in pool_features]))
        block_parameters = [
            parameter.requires_grad_()
            for name, parameter in self.module.named_parameters()
            if name.startswith(self.model.last_block_prefixes)
        ]
        parameters = [head.requires_grad_(), *block_parameters]
        optimizer = torch.optim.AdamW(parameters, 1e-5, weight_decay=0)
        for image_indices, text_indices in zip(image_batches, text_batches, strict=True):
            features = torch.cat([self.encode_images(image_indices), text_features[text_indices]])
            labels = torch.cat([self.labels[image_indices], text_labels[text_indices]])
            optimizer.zero_grad()
            functional.cross_entropy(math.exp(4) * features @ head.T, labels).backward()
            optimizer.step()
        return math.exp(4) * head.detach()


def compute_teacher_divergence(logits, image_features, pool_features):
    """Return BiomedCoOp's mean KL divergence from the prompts that are not outliers."""
    scores = torch.stack(
        [(image_features @ head.T).max(1).values.mean() for head in pool_features.unbind(1)]
    )
    robust_scores = (scores - scores.median()) / (scores - scores.median()).abs().median()
    is_inlier = ((robust_scores - robust_scores.mean()) / robust_scores.std()).abs() <= 1.5
    teacher_head = normalize_rows(pool_features[:, is_inlier].mean(1))
    teacher_log_probs = (image_features @ teacher_head.T).log_softmax(1)
    divergence = (teacher_log_probs.exp() * (teacher_log_probs - logits.log_softmax(1))).sum()
    return divergence / logits.numel()


class LoraLinear(nn.Module):
    """A linear layer plus one low-rank update for each of its fused projections."""

    def __init__(self, base_layer, a_matrices, dropout):
        super().__init__()
        self.base_layer = base_layer
        self.dropout = dropout
        self.lora_a = nn.ParameterList(torch.tensor(matrix) for matrix in a_matrices)
        self.lora_b = nn.ParameterList(
            torch.zeros(matrix.shape[1], LORA_RANK) for matrix in a_matrices
        )

    def forward(self, inputs):
        updates = [
            functional.dropout(inputs, self.dropout, self.training) @ lora_a.T @ lora_b.T
            for lora_a, lora_b in zip(self.lora_a, self.lora_b, strict=True)
        ]
        return self.base_layer(inputs) + torch.cat(updates, -1) / math.sqrt(LORA_RANK)


class LoraParametrization(LoraLinear):
    """The same updates, added directly to a fused weight matrix."""

    def forward(self, weight):
        updates = [lora_b @ lora_a for lora_a, lora_b in zip(self.lora_a, self.lora_b, strict=True)]
        return weight + torch.cat(updates) / math.sqrt(LORA_RANK)
