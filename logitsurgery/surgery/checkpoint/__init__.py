"""Reading and writing Hugging Face checkpoints without loading the model."""
