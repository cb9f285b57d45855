"""The servers' entry points. Every process of a server runs them, so they import nothing until the switch is on."""

from jitgemm import settings


def vllm() -> None:
    if settings.plugin():
        from jitgemm.integrations.vllm.plugin import install

        install()


def sglang() -> None:
    try:
        if settings.plugin():
            from jitgemm.integrations.sglang.plugin import install

            install()
    except Exception as error:  # which SGLang would only log, and then serve without the plugin
        raise SystemExit(f"jitgemm: {error}") from error
