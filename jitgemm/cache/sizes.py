"""Numbers of bytes, as people write them."""

import re

_PREFIXES = "KMGT"
_SIZE = re.compile(rf"([0-9]{{1,18}})(?:\.([0-9]{{1,9}}))? *(?:([{_PREFIXES}])(I?))?B?")


def parse_size(text: str) -> int | None:
    """`2GB` and `2G` are powers of 1000, and `2GiB` and `2Gi` of 1024. None if `text` is no size."""
    match = _SIZE.fullmatch(text.strip().upper())
    if not match or (match[2] and not match[3]):
        return None
    whole, fraction, prefix, binary = match.groups("")
    unit = (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1 if prefix else 0)
    return int(int(whole + fraction) * unit // 10 ** len(fraction))


def format_size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, len(_PREFIXES))
    return f"{size / 1000**power:.4g} {('', *_PREFIXES)[power]}B"
