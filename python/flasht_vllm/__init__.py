"""FlashT as vLLM's attention backend CUSTOM. Every process of vLLM imports this file, so it loads nothing else."""

from typing import Any


def register() -> None:
    """vLLM's entry point. It leaves a slot alone that another plugin has taken."""
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, "flasht_vllm.BackendForTheModel")
    if not MLAPrefillBackendEnum.CUSTOM.is_overridden():
        register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM, "flasht_vllm.latent_prefill.LatentPrefill")


def __getattr__(name: str) -> Any:
    """There is one slot, and a class is either latent or not. vLLM looks the name up as it builds each layer."""
    if name != "BackendForTheModel":
        raise AttributeError(f"module 'flasht_vllm' has no attribute {name!r}")
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    if config and config.model_config and config.model_config.use_mla:
        from flasht_vllm.latent import LatentBackend

        return LatentBackend
    from flasht_vllm.ordinary import Backend

    return Backend
