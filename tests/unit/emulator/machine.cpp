// The part of sm_100 that the tcgen05 kernels use, written from the PTX ISA. Memory starts out as NaN.
#include <cmath>
#include <cstring>
#include <map>
#include <string>

#include "cuda.h"
#include "threads.h"

Index threadIdx, blockIdx, gridDim;

// ---- CTAs. An address in the cluster's shared memory has the rank in its top byte.

constexpr u32 RESERVED_BYTES = 1024, LANES = 128, COLUMNS = 512;

struct Mbarrier { int count, pending, bytes = 0; u32 phase = 0; };
struct Warp { Meeting meeting; u32 values[2][32]; };
struct Cta {
  std::vector<unsigned char> shared;
  std::vector<float> tensor = std::vector<float>(LANES * COLUMNS, NAN);
  std::map<u32, Mbarrier> barriers;
  Warp warps[32];
  Meeting everyone;
  u32 running, first_column = 0, columns = 0, allocating_warp = 0;
  bool relinquished = false;
};

static std::vector<Cta> ctas;
static Meeting cluster, pair;
static u32 block_size, last_stage_start, least_stage_gap;
static bool starts_a_stage;
static const void* parameters;

static Cta& own() { return ctas[self->rank]; }

static unsigned char* shared_at(u32 address, u32 bytes) {
  const u32 rank = address >> 24, offset = address & 0xffffff;
  require(rank < ctas.size() && ctas[rank].running, "access to a CTA that has exited");
  require(offset >= RESERVED_BYTES && offset + bytes <= ctas[rank].shared.size(), "access beyond shared memory");
  return &ctas[rank].shared[offset];
}

unsigned char* dynamic_shared_memory() { return &own().shared[RESERVED_BYTES]; }
unsigned long __cvta_generic_to_shared(const void* p) { return self->rank << 24 | (const unsigned char*)p - &own().shared[0]; }
void* __cvta_shared_to_generic(u32 address) { return self->touched_shared = true, shared_at(address, 1); }
void __syncthreads() { own().everyone.attend(block_size), self->needs_fence_after = true; }

const u32* values_of_the_warp(u32 mine) {
  Warp& warp = own().warps[self->index / 32];
  u32* values = warp.values[warp.meeting.phase % 2];
  values[self->index % 32] = mine;
  warp.meeting.attend(32);
  return values;
}

u64 special_register(const char* name) {
  if (!strcmp(name, "cluster_ctarank")) return self->rank;
  require(!strcmp(name, "clock"), name);
  wait_until([] { return true; });
  return now;
}

static void require_proxy_fence() {
  for (Thread* lane = self - self->index % 32; lane < self - self->index % 32 + 32; ++lane)
    require(!lane->touched_shared, "no proxy fence after a store to shared memory");
}

// ---- mbarriers.

static Mbarrier& barrier_at(u32 address) {
  shared_at(address, 8);
  require(ctas[address >> 24].barriers.count(address), "use of a barrier that is not initialised");
  return ctas[address >> 24].barriers[address];
}

static void update(u32 address, int arrivals, int bytes) {
  Mbarrier& barrier = barrier_at(address);
  barrier.pending -= arrivals, barrier.bytes += bytes;
  require(barrier.pending >= 0 && abs(barrier.bytes) < 1 << 20, "a barrier's count is out of range");
  if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.count, ++barrier.phase;
}

static void arrive(u32 address, int bytes, bool remote) {
  require(remote || address >> 24 == self->rank, "a local instruction names another CTA");
  require(!self->load_in_flight && !self->needs_fence_before, "no wait and fence between tcgen05.ld and an arrival");
  if (self->issues_loads) require_proxy_fence();
  if (address >> 24 == self->rank) update(address, 1, bytes);
  else in_flight.push_back([=] { update(address, 1, bytes); });
}

static void try_wait(const u64* o) {
  require(o[1] >> 24 == self->rank, "a wait on another CTA's barrier");
  wait_until([barrier = &barrier_at(o[1]), parity = o[2]] { return barrier->phase % 2 != parity; });
  self->needs_fence_after = true, *(u32*)o[0] = 1;
}

// ---- TMA.

struct Map { u64 address, extents[3], strides[2], box[3], element_bytes, swizzle_bytes; };

static u32 swizzled(u32 address, u32 span) { return address ^ (address >> 7 & span / 16 - 1) << 4; }

// Gives each element's place in shared memory, and in global memory or null.
template <class Visit> static void for_each_element(const Map& map, u32 start, const int (&at)[3], Visit visit) {
  require(map.address && map.box[0] * map.element_bytes == map.swizzle_bytes && map.box[2] == 1, "a bad tensor map");
  require(start % (8 * map.swizzle_bytes) == 0 && at[0] * map.element_bytes % 16 == 0, "a misaligned box");
  for (u64 line = 0; line < map.box[1]; ++line) {
    for (u64 along = 0; along < map.box[0]; ++along) {
      const u64 x = at[0] + along, y = at[1] + line, z = at[2];
      const bool inside = x < map.extents[0] && y < map.extents[1] && z < map.extents[2];
      const u32 address = swizzled(start + (line * map.box[0] + along) * map.element_bytes, map.swizzle_bytes);
      visit(shared_at(address, map.element_bytes),
            inside ? (char*)map.address + x * map.element_bytes + y * map.strides[0] + z * map.strides[1] : nullptr);
    }
  }
}

// The destination is undefined from the moment of issue.
static void tma_load(const u64* o, u32 group) {
  const Map map = *(const Map*)o[1];
  const u32 start = o[0], barrier = o[5], bytes = map.box[1] * map.swizzle_bytes;
  const int at[3] = {int(o[2]), int(o[3]), int(o[4])};
  require(self->waited_for_previous_kernel, "a load before the wait for the previous kernel");
  require(group == 2 || barrier >> 24 == start >> 24, "a load signals another CTA without cta_group::2");
  self->issues_loads = true;
  memset(shared_at(start, bytes), 0xff, bytes);
  in_flight.push_back([=] {
    for_each_element(map, start, at, [&](void* to, const char* from) { memcpy(to, from ? from : "\0\0\0", map.element_bytes); });
    update(barrier, 0, -int(bytes));
  });
}

// A store reads its source as late as it may: when it is waited for.
static void tma_store(const u64* o) {
  const Map map = *(const Map*)o[0];
  const int at[3] = {int(o[1]), int(o[2]), int(o[3])};
  require_proxy_fence();
  self->open_stores.push_back([=, start = u32(o[4])] {
    for_each_element(map, start, at, [&](void* from, char* to) { to && memcpy(to, from, map.element_bytes); });
  });
}

static void wait_for_stores(const u64* o) {
  for (; self->store_groups.size() > o[0]; self->store_groups.pop_front())
    for (const auto& store : self->store_groups.front()) store();
}

// ---- Tensor memory and the tensor cores.

static u32 field(u64 word, int first, int last) { return word >> first & (1ull << last - first + 1) - 1; }

static void collectively(u32 group) {
  require(group == ctas.size(), "cta_group is not the cluster's size");
  __syncwarp();
  if (group == 2) pair.attend(64);
}

// From the top, so that a kernel which takes the address to be 0 fails.
static void allocate(const u64* o, u32 group) {
  const u32 columns = o[1];
  for (const Thread& thread : threads) require(thread.started, "allocation before the other CTA is known to run");
  collectively(group);
  require(columns >= 32 && columns <= COLUMNS && !(columns & columns - 1) && !own().relinquished, "a bad allocation");
  own().first_column = COLUMNS - columns, own().columns = columns, own().allocating_warp = self->index / 32;
  memcpy(shared_at(o[0], 4), &own().first_column, 4);
}

static void deallocate(const u64* o, u32 group) {
  require(o[0] == own().first_column && o[1] == own().columns && self->index / 32 == own().allocating_warp, "a bad deallocation");
  collectively(group);
  for (const Cta& cta : ctas) require(cta.running, "deallocation after the other CTA has exited");
  own().columns = 0;
}

static float* tensor_at(Cta& cta, u32 lane, u32 column, u32 count) {
  require(lane < LANES && column >= cta.first_column && column + count <= cta.first_column + cta.columns, "access beyond the allocation");
  return &cta.tensor[lane * COLUMNS + column];
}

// The ISA's canonical layouts under the 128-byte swizzle, where T is 8 elements:
//   K-major ((8,m),(T,2k)):((8T,SBO),(1,T))    MN-major ((T,8,m),(8,k)):((1,T,LBO),(8T,SBO))
static float element(u32 rank, u64 descriptor, bool mn_major, u32 type, u32 mn, u32 k) {
  const u32 start = field(descriptor, 0, 13) * 16, leading = field(descriptor, 16, 29) * 16, stride = field(descriptor, 32, 45) * 16;
  const u32 offset = mn_major ? mn % 64 * 2 + mn / 64 * leading + k % 8 * 128 + k / 8 * stride : mn % 8 * 128 + mn / 8 * stride + k * 2;
  const void* stored = shared_at(rank << 24 | swizzled(start + offset, 128), 2);
  return type == 1 ? __uint_as_float(*(const unsigned short*)stored << 16) : float(*(const _Float16*)stored);
}

static void mma(const u64* o, u32 group) {
  const u64 d = o[0], a = o[1], b = o[2], how = o[3];
  const u32 m = field(how, 24, 28) * 16, n = field(how, 17, 22) * 8, accumulate = *(u32*)o[4];
  require(!self->needs_fence_after, "no fence between a wait and tcgen05.mma");
  require(group == ctas.size() && self->rank == 0 && m == LANES * group && n && n <= 256 && n % (16 * group) == 0, "a bad shape");
  require(field(how, 4, 5) == 1 && field(how, 7, 9) < 2 && field(how, 10, 12) < 2 && !(how & 0xe080604f), "a bad instruction descriptor");
  for (u64 matrix : {a, b})
    require(field(matrix, 46, 60) == 1 && field(matrix, 61, 63) == 2 && !(matrix & 0xc000c000), "a bad matrix descriptor");
  if (starts_a_stage) least_stage_gap = std::min(least_stage_gap, now - last_stage_start), last_stage_start = now;
  starts_a_stage = false;
  tensor_cores.push_back([=] {
    static float columns[16][256];
    for (u32 k = 0; k < 16; ++k)
      for (u32 j = 0; j < n; ++j) columns[k][j] = element(j / (n / group), b, field(how, 16, 16), field(how, 10, 12), j % (n / group), k);
    for (u32 i = 0; i < m; ++i) {
      float* __restrict sums = tensor_at(ctas[i / LANES], field(d, 16, 31) + i % LANES, field(d, 0, 15), n);
      if (!accumulate) std::fill_n(sums, n, 0.f);
      for (u32 k = 0; k < 16; ++k) {
        const float factor = element(i / LANES, a, field(how, 15, 15), field(how, 7, 9), i % LANES, k);
        for (u32 j = 0; j < n / 16 * 16; ++j) sums[j] += factor * columns[k][j];
      }
    }
  });
}

static void commit(u32 address, u32 ranks, u32 group) {
  require(group == ctas.size(), "cta_group is not the cluster's size");
  starts_a_stage = true;
  tensor_cores.push_back([=] {
    for (u32 rank = 0; rank < 2; ++rank)
      if (ranks >> rank & 1) in_flight.push_back([=] { update(rank << 24 | address & 0xffffff, 1, 0); });
  });
}

template <u32 COUNT> static void load_32x32b(const u64* o) {
  const u32 lane = field(o[COUNT], 16, 31);
  require(!self->needs_fence_after, "no fence between a wait and tcgen05.ld");
  require(values_of_the_warp(o[COUNT])[0] == o[COUNT] && lane == self->index / 32 % 4 * 32, "a warp reads lanes that are not its own");
  const float* sums = tensor_at(own(), lane + self->index % 32, field(o[COUNT], 0, 15), COUNT);
  for (u32 i = 0; i < COUNT; ++i) *(float*)o[i] = sums[i];
  self->load_in_flight = self->needs_fence_before = true;
}

// ---- The instruction set. Operands come in the order that PTX writes them.

struct Instruction { void (*run)(const u64*); const char* opcode; };

#define DO(...) {[](const u64* o) { __VA_ARGS__; }}
#define FOR_BOTH_GROUPS(before, after, ...)                          \
  {before "cta_group::1" after, DO(const u32 group = 1; __VA_ARGS__)}, \
  {before "cta_group::2" after, DO(const u32 group = 2; __VA_ARGS__)}

static std::map<std::string, Instruction> instructions = {
    {"mov.u32", DO(*(u32*)o[0] = o[1])},
    {"setp.ne.u32", DO(*(u32*)o[0] = o[1] != o[2])},
    {"selp.u32", DO(*(u32*)o[0] = *(u32*)o[3] ? o[1] : o[2])},
    {"mul.rn.f32", DO(*(float*)o[0] = __uint_as_float(o[1]) * __uint_as_float(o[2]))},
    {"max.NaN.f32", DO(float a = __uint_as_float(o[1]), b = __uint_as_float(o[2]); *(float*)o[0] = a > b || a != a ? a : b)},
    {"min.NaN.f32", DO(float a = __uint_as_float(o[1]), b = __uint_as_float(o[2]); *(float*)o[0] = a < b || a != a ? a : b)},
    {"ex2.approx.ftz.f32", DO(*(float*)o[0] = __builtin_exp2f(__uint_as_float(o[1])))},
    {"tanh.approx.f32", DO(*(float*)o[0] = __builtin_tanhf(__uint_as_float(o[1])))},
    {"rcp.approx.ftz.f32", DO(*(float*)o[0] = 1 / __uint_as_float(o[1]))},
    {"cvt.f32.f16", DO(*(float*)o[0] = __builtin_bit_cast(_Float16, (unsigned short)o[1]))},
    {"cvt.rn.f16.f32", DO(*(_Float16*)o[0] = __uint_as_float(o[1]))},
    {"cvt.rn.bf16.f32", DO(*(unsigned short*)o[0] = std::isnan(__uint_as_float(o[1])) ? 0x7fff : o[1] + 0x7fff + (o[1] >> 16 & 1) >> 16)},
    {"elect.sync", DO(__syncwarp(), *(u32*)o[0] = self->index % 32 == 5)},
    {"prefetch.global.L1", DO()},
    {"prefetch.tensormap", DO(require(((const Map*)o[0])->address, "a blank tensor map is prefetched"))},
    {"griddepcontrol.wait", DO(self->waited_for_previous_kernel = true)},
    {"griddepcontrol.launch_dependents", DO()},

    {"mapa.shared::cluster.u32", DO(*(u32*)o[0] = o[2] << 24 | o[1] & 0xffffff)},
    {"barrier.cluster.arrive.release", DO(self->cluster_phase = cluster.arrive(threads.size()))},
    {"barrier.cluster.wait", DO(cluster.wait(self->cluster_phase), self->needs_fence_after = true)},
    {"fence.mbarrier_init.release.cluster", DO()},
    {"fence.proxy.async", DO(self->touched_shared = false)},
    {"fence.proxy.async.shared::cta", DO(self->touched_shared = false)},
    {"mbarrier.init.shared::cta.b64", DO(own().barriers[o[0]] = {int(o[1]), int(o[1])})},
    {"mbarrier.arrive.shared::cta.b64", DO(arrive(o[0], 0, false))},
    {"mbarrier.arrive.expect_tx.shared::cta.b64", DO(arrive(o[0], o[1], false))},
    {"mbarrier.arrive.shared::cluster.b64", DO(arrive(o[0], 0, true))},
    {"mbarrier.arrive.release.cluster.shared::cluster.b64", DO(arrive(o[0], 0, true))},
    {"mbarrier.try_wait.parity.shared::cta.b64", {try_wait}},
    {"mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64", {try_wait}},

    {"cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes", DO(tma_load(o, 1))},
    {"cp.async.bulk.tensor.3d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes", DO(tma_load(o, 2))},
    {"cp.async.bulk.tensor.3d.global.shared::cta.bulk_group", {tma_store}},
    {"cp.async.bulk.commit_group", DO(self->store_groups.push_back(self->open_stores), self->open_stores.clear())},
    {"cp.async.bulk.wait_group.read", {wait_for_stores}},
    {"cp.async.bulk.wait_group", {wait_for_stores}},

    FOR_BOTH_GROUPS("tcgen05.alloc.", ".sync.aligned.shared::cta.b32", allocate(o, group)),
    FOR_BOTH_GROUPS("tcgen05.relinquish_alloc_permit.", ".sync.aligned", collectively(group), own().relinquished = true),
    FOR_BOTH_GROUPS("tcgen05.dealloc.", ".sync.aligned.b32", deallocate(o, group)),
    FOR_BOTH_GROUPS("tcgen05.mma.", ".kind::f16", mma(o, group)),
    FOR_BOTH_GROUPS("tcgen05.commit.", ".mbarrier::arrive::one.shared::cluster.b64", commit(o[0], 1 << (o[0] >> 24), group)),
    FOR_BOTH_GROUPS("tcgen05.commit.", ".mbarrier::arrive::one.shared::cluster.multicast::cluster.b64", commit(o[0], o[1], group)),
    {"tcgen05.ld.sync.aligned.32x32b.x16.b32", {load_32x32b<16>}},
    {"tcgen05.ld.sync.aligned.32x32b.x32.b32", {load_32x32b<32>}},
    {"tcgen05.ld.sync.aligned.32x32b.x64.b32", {load_32x32b<64>}},
    {"tcgen05.wait::ld.sync.aligned", DO(self->load_in_flight = false)},
    {"tcgen05.fence::before_thread_sync", DO(self->needs_fence_before = false)},
    {"tcgen05.fence::after_thread_sync", DO(self->needs_fence_after = false)},
};

const Instruction* look_up(const char* opcode) { return &(instructions[opcode] = {instructions[opcode].run, opcode}); }

// An instruction that is not in the table is reported by its name.
void execute(const Instruction* it, std::initializer_list<u64> operands) { require(it->run, it->opcode), it->run(operands.begin()); }

// ---- A launch. Clusters run one after another, which they may, since none waits for another.

#define EXPORTED extern "C" __attribute__((visibility("default")))

static void thread_body() {
  run_thread(parameters);
  require(self->open_stores.empty() && self->store_groups.empty(), "exit with stores in flight");
  require(self->waited_for_previous_kernel, "exit before the wait for the previous kernel");
  if (!--own().running) require(!own().columns && own().relinquished, "exit with tensor memory or its permit held");
  self->done = true;
  _longjmp(scheduler, 1);
}

// Returns what went wrong, or null.
EXPORTED const char* launch(const char* parameter, u32 bytes, u32 grid, u32 cluster_size, u32 block, u32 shared_bytes, u32 seed) {
  constexpr size_t STACK_BYTES = 32 << 10;
  const std::unique_ptr<char[]> stacks(new char[cluster_size * block * STACK_BYTES]);
  alignas(64) static char aligned[1024];
  parameters = memcpy(aligned, parameter, bytes);
  fault = nullptr, gridDim.x = grid, block_size = block, least_stage_gap = ~0u;
  dice.seed(seed);
  for (u32 first = 0; first < grid && !fault; first += cluster_size) {
    ctas.assign(cluster_size, {}), threads.assign(cluster_size * block, {}), tensor_cores.clear(), in_flight.clear();
    cluster = pair = {}, starts_a_stage = true, last_stage_start = 0, now = 1 << 30;
    for (Cta& cta : ctas) cta.shared.assign(RESERVED_BYTES + shared_bytes, 0xff), cta.running = block;
    for (u32 i = 0; i < threads.size(); ++i) {
      Thread& thread = threads[i];
      thread.rank = i / block, thread.index = i % block;
      getcontext(&thread.start);
      thread.start.uc_stack = {&stacks[i * STACK_BYTES], 0, STACK_BYTES};
      makecontext(&thread.start, thread_body, 0);
    }
    run_to_the_end(first);
  }
  return fault;
}

// The fewest cycles between the first MMAs of two stages, in the last launch.
EXPORTED u32 shortest_stage() { return least_stage_gap; }
