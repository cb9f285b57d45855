"""From a `Kernel` to a cubin. Needs no GPU and no driver."""
