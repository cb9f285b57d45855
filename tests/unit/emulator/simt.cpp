// The machine for fp32 simt kernels: barriers, shuffles and cp.async.
//
// A copy poisons its target when it is issued, and lands only when a wait demands it. So a stage that is refilled too
// early, or read too early, gives NaN.
#include <cmath>
#include <cstring>

#include "cuda.h"
#include "threads.h"

constexpr u32 SHARED_BASE = 1024, POISON = ~0u;

struct Warp {
  Meeting meeting;
  u32 values[2][32];
};

Index threadIdx, blockIdx, gridDim, blockDim;
alignas(128) static unsigned char shared[256 << 10];
static u32 shared_size, copies_in_flight;
static const void* parameters;
static Meeting barrier;
static std::vector<Warp> warps;

unsigned char* dynamic_shared_memory() { return shared; }
unsigned long __cvta_generic_to_shared(const void* pointer) { return static_cast<const unsigned char*>(pointer) - shared + SHARED_BASE; }
void* __cvta_shared_to_generic(unsigned address) { return shared + (address - SHARED_BASE); }
void __syncthreads() { barrier.attend(blockDim.x); }

const unsigned* values_of_the_warp(unsigned mine) {
  Warp& warp = warps[self->index / 32];
  u32* const values = warp.values[warp.meeting.phase % 2];
  values[self->index % 32] = mine;
  warp.meeting.attend(32);
  return values;
}

// Operands: the target, the source, the size, and how much of it to read.
static void copy(const u64* x) {
  require(x[0] % x[2] == 0 && (!x[3] || x[1] % x[2] == 0) && x[3] <= x[2], "a misaligned copy");
  require(x[0] >= SHARED_BASE && x[0] + x[2] <= SHARED_BASE + shared_size, "a copy beyond shared memory");
  for (u32 i = 0; i < x[2] / 4; ++i, ++copies_in_flight) {
    u32* const to = static_cast<u32*>(__cvta_shared_to_generic(x[0])) + i;
    const float value = 4 * i < x[3] ? reinterpret_cast<const float*>(x[1])[i] : 0;
    require(!std::isnan(value), "a copy from outside the matrix");
    *to = POISON;
    self->open_stores.push_back([=] {
      require(*to == POISON, "a write under a copy in flight");
      *to = __float_as_uint(value), --copies_in_flight;
    });
  }
}

static void commit(const u64*) { self->store_groups.emplace_back().swap(self->open_stores); }

static void wait(const u64* x) {
  for (auto& groups = self->store_groups; groups.size() > x[0]; groups.pop_front())
    for (const auto& land : groups.front()) land();
}

static void multiply(const u64* x) { *reinterpret_cast<float*>(x[0]) = __uint_as_float(x[1]) * __uint_as_float(x[2]); }
static void nothing(const u64*) {}

struct Instruction {
  const char* prefix;
  void (*run)(const u64*);
};

static const Instruction INSTRUCTIONS[] = {
    {"cp.async.ca", copy},    {"cp.async.cg", copy}, {"cp.async.commit_group", commit}, {"cp.async.wait_group", wait},
    {"mul.rn.f32", multiply}, {"prefetch", nothing}, {"griddepcontrol", nothing},
};

const Instruction* look_up(const char* opcode) {
  for (const Instruction& instruction : INSTRUCTIONS)
    if (!strncmp(opcode, instruction.prefix, strlen(instruction.prefix))) return &instruction;
  return nullptr;
}

void execute(const Instruction* instruction, std::initializer_list<u64> operands) {
  require(instruction, "an unknown instruction");
  instruction->run(operands.begin());
}

static void thread_body() {
  run_thread(parameters);
  self->done = true;
  _longjmp(scheduler, 1);
}

extern "C" __attribute__((visibility("default")))
const char* launch(const char* parameter, u32 bytes, u32 grid, u32, u32 block, u32 shared_bytes, u32 seed) {
  constexpr size_t STACK_BYTES = 64 << 10;
  const std::unique_ptr<char[]> stacks(new char[block * STACK_BYTES]);
  alignas(64) static char aligned[1024];
  parameters = memcpy(aligned, parameter, bytes);
  fault = nullptr, gridDim.x = grid, blockDim.x = block, shared_size = shared_bytes;
  dice.seed(seed);
  for (u32 cta = 0; cta < grid && !fault; ++cta) {
    threads.assign(block, {}), warps.assign(block / 32, {}), barrier = {}, copies_in_flight = 0;
    memset(shared, 0xff, shared_bytes);
    for (u32 i = 0; i < block; ++i) {
      Thread& thread = threads[i];
      thread.rank = 0, thread.index = i;
      getcontext(&thread.start);
      thread.start.uc_stack = {&stacks[i * STACK_BYTES], 0, STACK_BYTES};
      makecontext(&thread.start, thread_body, 0);
    }
    run_to_the_end(cta);
    if (!fault && copies_in_flight) fault = "exit with copies in flight";
  }
  return fault;
}
