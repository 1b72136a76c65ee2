"""The kind of pipeline that trains a language model."""
