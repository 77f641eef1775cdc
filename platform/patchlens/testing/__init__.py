"""For plugin authors: tiny offline models, and the checks that the built-in plugins pass."""

from patchlens.testing.conformance import check_adapter, check_method, check_task
from patchlens.testing.tiny import ROWS, save_tiny_model, tiny_model, tiny_tokenizer

__all__ = ["ROWS", "check_adapter", "check_method", "check_task", "save_tiny_model", "tiny_model", "tiny_tokenizer"]
