"""The implementations that FlashT registers."""

# A name that contains "flash" would send transformers down paths that assume the flash-attn package.
NAME = "ft"
# What a model gets in place of NAME if its code expects the additive masks of eager attention. As a name, the choice
# belongs to one config, and survives copying and pickling.
ADDITIVE = "ft_additive"
NAMES = (NAME, ADDITIVE)
