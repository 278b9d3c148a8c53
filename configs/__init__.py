"""Hydra configs for `lightsplat train`, shipped as `lightsplat.configs`."""
