"""An attention implementation for transformers 5."""

from flasht._transformers.forward import attention_forward

__all__ = ["attention_forward", "register_with_transformers"]


def register_with_transformers() -> str:
    """Returns the name to pass as attn_implementation."""
    from flasht._transformers import registration  # which imports transformers

    return registration.register()
