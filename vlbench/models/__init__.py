"""Support for torch backbones: inference, fine-tuning, checkpoints and hub downloads."""
