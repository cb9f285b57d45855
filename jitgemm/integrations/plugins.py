"""The servers' entry points. Every process of a server runs them, so they import nothing until the switch is on."""

from jitgemm import settings


def vllm() -> None:
    if settings.plugin():
        from jitgemm.integrations.vllm.plugin import install

        install()
