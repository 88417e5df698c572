"""Tiny dual encoders, saved in their libraries' formats, with reference forward passes."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import open_clip
import safetensors.torch
import timm
import tokenizers
import torch
import transformers
from torch import nn

from tests import fakes

SPECIAL_TOKENS = ["<pad>", "<unk>", "<s>", "</s>"]
VOCABULARY = [*SPECIAL_TOKENS, "a", "photo", "of", ".", "the", "image", *fakes.CLASSES]
PAD_TOKEN_ID = 0
BOS_TOKEN_ID = 2
EOS_TOKEN_ID = 3
CONTEXT_LENGTH = 24
ENCODER_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
VISION_CONFIG = ENCODER_CONFIG | {"image_size": 16, "patch_size": 4}
TEXT_CONFIG = ENCODER_CONFIG | {
    "vocab_size": len(VOCABULARY),
    "max_position_embeddings": CONTEXT_LENGTH,
    "pad_token_id": PAD_TOKEN_ID,
    "bos_token_id": BOS_TOKEN_ID,
    "eos_token_id": EOS_TOKEN_ID,
}


@dataclass(kw_only=True)
class DualEncoder:
    """A saved model, with the functions that a reference implementation needs to run it."""

    backbone: str
    """The value of `--backbone` that loads it."""
    module: nn.Module
    preprocess_image: Callable | None
    encode_images: Callable
    """Maps (module, pixels) to image features."""
    encode_embeddings: Callable
    """Maps (module, token embeddings, token IDs), padded to full length, to text features."""
    embedding_name: str
    """Name of the token embedding submodule."""
    tokenize: Callable
    context_offset: int
    """Position of the first token after any start token."""
    last_block_prefixes: tuple
    """Name prefixes of the parameters of the last image block and all subsequent layers."""


def save_tokenizer(directory, template, pad_token="<pad>"):
    """Save a word-level tokenizer, and return a function from texts to padded token IDs."""
    token_ids = {token: index for index, token in enumerate(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(token_ids, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("<s>", BOS_TOKEN_ID), ("</s>", EOS_TOKEN_ID)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=pad_token,
        unk_token="<unk>",
        model_max_length=CONTEXT_LENGTH,
    )
    tokenizer.save_pretrained(directory)
    return lambda texts: tokenizer(texts, padding="max_length", return_tensors="pt")["input_ids"]


def _save_transformers_model(directory, module):
    """Save `module` with an image processor, and return its preprocessing function."""
    module.logit_scale.data.fill_(3.0)
    module.eval().save_pretrained(directory)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    processor.save_pretrained(directory)
    return lambda image: processor([image.convert("RGB")], return_tensors="pt")["pixel_values"][0]


def _encode_transformers_images(module, pixels):
    return module.get_image_features(pixel_values=pixels).pooler_output


def _create_causal_mask(length):
    return torch.full((length, length), -torch.inf).triu(1)


def save_clip(directory):
    def encode_embeddings(module, embeddings, token_ids):
        text_model = module.text_model
        hidden_states = text_model.embeddings(inputs_embeds=embeddings)
        causal_mask = _create_causal_mask(CONTEXT_LENGTH)[None, None]
        hidden_states = text_model.encoder(hidden_states, causal_mask).last_hidden_state
        pooled = text_model.final_layer_norm(hidden_states)[token_ids == EOS_TOKEN_ID]
        return module.text_projection(pooled)

    config = transformers.CLIPConfig(
        text_config=TEXT_CONFIG, vision_config=VISION_CONFIG, projection_dim=24
    )
    module = transformers.CLIPModel(config)
    preprocess_image = _save_transformers_model(directory, module)
    return DualEncoder(
        backbone=f"hf:model={directory}",
        module=module,
        preprocess_image=preprocess_image,
        encode_images=_encode_transformers_images,
        encode_embeddings=encode_embeddings,
        embedding_name="text_model.embeddings.token_embedding",
        tokenize=save_tokenizer(directory, "<s> $A </s>"),
        context_offset=1,
        last_block_prefixes=(
            "vision_model.encoder.layers.1.",
            "vision_model.post_layernorm",
            "visual_projection",
        ),
    )


def save_siglip(directory):
    config = transformers.SiglipConfig(text_config=TEXT_CONFIG, vision_config=VISION_CONFIG)
    module = transformers.SiglipModel(config)
    tokenize = save_tokenizer(directory, "$A </s>", pad_token="</s>")
    preprocess_image = _save_transformers_model(directory, module)
    return wrap_siglip(f"hf:model={directory}", module, tokenize, preprocess_image)


def wrap_siglip(backbone, module, tokenize, preprocess_image=None):
    def encode_embeddings(module, embeddings, _token_ids):
        text_model = module.text_model
        hidden_states = text_model.embeddings(inputs_embeds=embeddings)
        hidden_states = text_model.encoder(hidden_states).last_hidden_state
        return text_model.head(text_model.final_layer_norm(hidden_states)[:, -1])

    last_block_index = len(module.vision_model.encoder.layers) - 1
    return DualEncoder(
        backbone=backbone,
        module=module,
        preprocess_image=preprocess_image,
        encode_images=_encode_transformers_images,
        encode_embeddings=encode_embeddings,
        embedding_name="text_model.embeddings.token_embedding",
        tokenize=tokenize,
        context_offset=0,
        last_block_prefixes=(
            f"vision_model.encoder.layers.{last_block_index}.",
            "vision_model.post_layernorm",
            "vision_model.head",
        ),
    )


def _save_open_clip_model(directory, module, config, **encoder_fields):
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    safetensors.torch.save_file(module.state_dict(), directory / "open_clip_model.safetensors")
    return DualEncoder(
        backbone=f"open-clip:model={directory}",
        module=module.eval(),
        preprocess_image=open_clip.image_transform(config["vision_cfg"]["image_size"], False),
        encode_images=lambda module, pixels: module.encode_image(pixels),
        context_offset=1,
        **encoder_fields,
    )


def patch_timm_model_size(monkeypatch):
    """Make `timm.create_model` build two-block models for 32-pixel images."""
    create_model = timm.create_model
    overrides = {"depth": 2, "embed_dim": 32, "num_heads": 2, "img_size": 32}
    monkeypatch.setattr(
        timm, "create_model", lambda *args, **kwargs: create_model(*args, **kwargs | overrides)
    )


def save_biomedclip(directory):
    """Save BiomedCLIP's architecture: a timm ViT, and a BERT with an MLP on its first token."""

    def encode_embeddings(module, embeddings, token_ids):
        outputs = module.text.transformer(
            inputs_embeds=embeddings, attention_mask=token_ids != PAD_TOKEN_ID
        )
        return module.text.proj(outputs.last_hidden_state[:, 0])

    transformers.BertConfig(**TEXT_CONFIG, initializer_range=0.2).save_pretrained(directory)
    tokenize = save_tokenizer(directory, "<s> $A </s>")
    text_config = {
        "hf_proj_type": "mlp",
        "hf_pooler_type": "cls_last_hidden_state_pooler",
        "hf_model_name": str(directory),
        "hf_tokenizer_name": str(directory),
        "hf_model_pretrained": False,
        "context_length": CONTEXT_LENGTH,
    }
    vision_config = {"timm_model_name": "vit_tiny_patch16_224", "timm_pool": "", "image_size": 32}
    config = {"embed_dim": 24, "vision_cfg": vision_config, "text_cfg": text_config}
    module = open_clip.CustomTextCLIP(**config)
    for embedding_type in ("word", "position", "token_type"):
        getattr(module.text.transformer.embeddings, f"{embedding_type}_embeddings").weight.data /= 5
    return _save_open_clip_model(
        directory,
        module,
        config,
        encode_embeddings=encode_embeddings,
        embedding_name="text.transformer.embeddings.word_embeddings",
        tokenize=tokenize,
        last_block_prefixes=("visual.trunk.blocks.1.", "visual.trunk.norm", "visual.head"),
    )


def save_open_clip(directory, config=None):
    """Save a model with open_clip's native image and text transformers."""

    def encode_embeddings(module, embeddings, token_ids):
        hidden_states = module.transformer(
            embeddings + module.positional_embedding, attn_mask=_create_causal_mask(77)
        )
        pooled = module.ln_final(hidden_states)[torch.arange(len(token_ids)), token_ids.argmax(1)]
        return pooled @ module.text_projection

    config = config or {
        "embed_dim": 24,
        "vision_cfg": {
            "image_size": 16,
            "patch_size": 4,
            "width": 32,
            "head_width": 16,
            "layers": 2,
        },
        "text_cfg": {"width": 16, "heads": 2, "layers": 2},
    }
    last_block_index = config["vision_cfg"]["layers"] - 1
    return _save_open_clip_model(
        directory,
        open_clip.CLIP(**config),
        config,
        encode_embeddings=encode_embeddings,
        embedding_name="token_embedding",
        tokenize=open_clip.tokenize,
        last_block_prefixes=(
            f"visual.transformer.resblocks.{last_block_index}.",
            "visual.ln_post",
            "visual.proj",
        ),
    )


MODEL_FACTORIES = {
    "clip": save_clip,
    "siglip": save_siglip,
    "biomedclip": save_biomedclip,
    "open_clip": save_open_clip,
}
