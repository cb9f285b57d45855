// ---- Groups along K. Steps keep to the grid of TILE_K, so a group's first and last also hold its neighbours' elements.

// Zeroes all of an operand's part of a stage but for elements `begin` to `end` of its K.
template <class Operand, int THREADS> DEVICE void keep_only(const Ring& ring, int begin, int end, u32 thread) {
  constexpr int VECTOR = 16 / sizeof(In), WIDTH = Operand::K_MAJOR ? VECTOR : 1;
#pragma unroll 1
  for (u32 byte = 16 * thread; byte < Operand::PANELS * Operand::PANEL_BYTES; byte += 16 * THREADS) {
    const int line = byte % Operand::PANEL_BYTES / 128;
    const int k = Operand::K_MAJOR ? byte / Operand::PANEL_BYTES * LINE_ELEMENTS + (byte / 16 ^ line) % 8 * VECTOR : line;
    void* const vector = __cvta_shared_to_generic(ring.data() + Operand::OFFSET + byte);
    if (k + WIDTH <= begin || k >= end) {
      *static_cast<uint4*>(vector) = {};
    } else if (k < begin || k + WIDTH > end) {
#pragma unroll 1
      for (int i = 0; i < WIDTH; ++i)
        if (k + i < begin || k + i >= end) static_cast<In*>(vector)[i] = {};
    }
  }
}

// Both operands are masked, since zero times a neighbour's NaN would still be NaN. THREADS threads share the work.
template <int THREADS> DEVICE void zero_neighbours(const Ring& ring, const Work& work, int k0, u32 thread) {
  keep_only<OperandA, THREADS>(ring, work.k_begin - k0, work.k_end - k0, thread);
  keep_only<OperandB, THREADS>(ring, work.k_begin - k0, work.k_end - k0, thread);
}
