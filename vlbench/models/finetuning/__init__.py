"""Trainable encoders, the training loop and the predictor of fine-tuned models."""
