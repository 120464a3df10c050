"""Hugging Face models and PEFT adapters."""
