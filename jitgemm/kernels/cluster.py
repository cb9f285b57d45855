"""Who sends what to whom inside a cluster. docs/multicast.md draws it."""

from typing import NamedTuple


class Role(NamedTuple):
    """One CTA's place in its cluster. The masks have one bit for each rank."""

    m: int  # its tile's row, which is also the slice of b that it fetches
    n: int  # its tile's column, which is also the slice of a that it fetches
    k: int  # its part of K
    a_receivers: int
    b_receivers: int
    senders: int  # the CTAs that write into its stages, and so must hear when one is free


def roles(along_m: int, along_n: int, split_k: int) -> tuple[Role, ...]:
    """The role of each rank. M varies fastest and K slowest."""

    def bit(m: int, n: int, k: int) -> int:
        return 1 << (m + along_m * (n + along_n * k))

    def role(m: int, n: int, k: int) -> Role:
        same_rows_of_a = sum(bit(m, other, k) for other in range(along_n))
        same_columns_of_b = sum(bit(other, n, k) for other in range(along_m))
        return Role(m, n, k, same_rows_of_a, same_columns_of_b, senders=same_rows_of_a | same_columns_of_b)

    return tuple(role(m, n, k) for k in range(split_k) for n in range(along_n) for m in range(along_m))


def receivers_per_cta(along_m: int, along_n: int) -> int:
    """How many CTAs, itself included, receive one CTA's loads. All must free a stage before it is refilled."""
    return along_m + along_n - 1
