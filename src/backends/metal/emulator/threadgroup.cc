#include "backends/metal/emulator/threadgroup.h"

#include <fmt/core.h>
#include <immintrin.h>
#include <ucontext.h>

#include <array>
#include <csignal>
#include <cstring>
#include <mutex>

#include "backends/metal/emulator/guarded_memory.h"
#include "backends/metal/kernels/arguments.h"
#include "quern/error.h"

// Saves the registers that a call must keep and the stack pointer, and goes on from another such save.
extern "C" void quern_switch_fiber(void** saved, void* resumed);
asm(R"(
  .pushsection .text
  .type quern_switch_fiber, @function
quern_switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace quern::metal {
namespace {

constexpr uint32_t kLanes = msl::kLanes;
constexpr int kSavedRegisters = 6;
// The odd size keeps the stacks' tops apart in the cache.
constexpr size_t kStackBytes = (64 << 10) + 320;

enum class Stop : uint8_t { kNotStarted, kSimdgroup, kThreadgroup, kEnd };

struct Fiber {
  void* saved;
  const char* site;
  uint64_t trace;  // a hash of its matrix operations and their addresses
  Stop stop;
};

// As in metal_stdlib.
struct alignas(16) Exchange {
  std::array<std::array<std::byte, 16>, kLanes + 1> values;
  bool has_result;
};

struct State {
  std::mutex mutex;
  struct sigaction earlier_action;
  uint32_t earlier_control;
  std::byte* stacks_end;

  const Threadgroup* group;
  std::array<Fiber, msl::kMaxThreads> fibers;
  void* scheduler;
  uint32_t simdgroup, lane, turn;  // of the running thread
  uint32_t first_lane, lane_step;
  Fiber* running;
  // A lane may write the next exchange while others still read the last.
  std::array<Exchange, 2> exchanges;
  uint32_t round;
  pthread_t thread;
  bool has_faulted;
} state;

// Gives the turn to the simdgroup's next lane. Tells whether there is one.
bool take_turn(uint32_t turn) {
  if (turn == kLanes) return false;
  state.turn = turn;
  state.lane = (state.first_lane + turn * state.lane_step) % kLanes;
  state.running = &state.fibers[state.simdgroup * kLanes + state.lane];
  return true;
}

[[noreturn]] void leave_for(void* resumed) {
  void* abandoned = nullptr;
  quern_switch_fiber(&abandoned, resumed);
  __builtin_unreachable();
}

// Threads that never stop share one stack, and need no switch.
[[noreturn]] void run_threads() {
  const Threadgroup& group = *state.group;
  do {
    group.entry(group.arguments, group.groups, group.memory, group.position, group.grid, Uint2{group.threads, 1},
                state.lane, state.simdgroup);
    state.running->stop = Stop::kEnd, state.running->site = nullptr;
    if (!take_turn(state.turn + 1)) leave_for(state.scheduler);
  } while (state.running->stop == Stop::kNotStarted);
  leave_for(state.running->saved);
}

// Where the lane whose turn it is goes on.
void* resumption() {
  if (state.running->stop != Stop::kNotStarted) return state.running->saved;
  auto** top = reinterpret_cast<void**>(state.stacks_end - (state.running - state.fibers.data()) * kStackBytes);
  top[-1] = nullptr;  // where a call would have put its return address
  top[-2] = reinterpret_cast<void*>(run_threads);
  return top - 2 - kSavedRegisters;
}

// Lanes hand over to each other directly, since a return to the same call is one that the processor predicts.
void stop_at(Stop stop, const char* site) {
  Fiber& own = *state.running;
  own.stop = stop, own.site = site;
  quern_switch_fiber(&own.saved, take_turn(state.turn + 1) ? resumption() : state.scheduler);
}

// A matrix operation needs no stop. Lane 0 does it for all, in its own copy of the matrices, and the next stop shows
// whether all lanes asked for the same.
bool leads(const char* site, const void* address = nullptr, uint64_t layout = 0) {
  uint64_t& trace = state.running->trace;
  trace = (trace + reinterpret_cast<uintptr_t>(site) + (reinterpret_cast<uintptr_t>(address) << 16) + (layout << 48)) *
          0x9e3779b97f4a7c15;
  return state.lane == 0;
}

std::string place_of(const Fiber& fiber) {
  return fmt::format("thread {} {}{}", &fiber - state.fibers.data(), fiber.site != nullptr ? "waits at " : "has ended",
                     fiber.site != nullptr ? fiber.site : "");
}

void require_together(const Fiber& a, const Fiber& b) {
  if (a.stop != b.stop || a.site != b.site) throw Error(fmt::format("{}, but {}", place_of(a), place_of(b)));
}

// As far as a threadgroup barrier or the end.
void run_simdgroup(uint32_t simdgroup) {
  state.simdgroup = simdgroup;
  const Fiber* lanes = &state.fibers[simdgroup * kLanes];
  do {
    state.exchanges[++state.round % 2].has_result = false;
    take_turn(0);
    quern_switch_fiber(&state.scheduler, resumption());
    if (state.has_faulted) {
      throw Error(fmt::format("thread {} touched memory out of bounds", simdgroup * kLanes + state.lane));
    }
    for (uint32_t lane = 1; lane < kLanes; ++lane) {
      require_together(lanes[0], lanes[lane]);
      if (lanes[lane].trace == lanes[0].trace) continue;
      throw Error(fmt::format("{}, but its matrix operations weren't those of its simdgroup", place_of(lanes[lane])));
    }
  } while (lanes[0].stop == Stop::kSimdgroup);
}

void leave_kernel() { leave_for(state.scheduler); }

void on_fault(int /*signal*/, siginfo_t* /*information*/, void* context) {
  if (state.group == nullptr || pthread_equal(pthread_self(), state.thread) == 0) {
    sigaction(SIGSEGV, &state.earlier_action, nullptr);  // the instruction then faults again, for that handler
    return;
  }
  state.has_faulted = true;
  static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_RIP] = reinterpret_cast<greg_t>(leave_kernel);
}

}  // namespace

Emulation::Emulation() {
  static const GuardedMemory stacks(msl::kMaxThreads * kStackBytes);
  state.mutex.lock();
  state.stacks_end = stacks.end();
  state.thread = pthread_self();
  struct sigaction action {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, &state.earlier_action);
  // Metal may take subnormal floats for 0.
  state.earlier_control = _mm_getcsr();
  _mm_setcsr(state.earlier_control | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
}

Emulation::~Emulation() {
  state.group = nullptr;
  _mm_setcsr(state.earlier_control);
  sigaction(SIGSEGV, &state.earlier_action, nullptr);
  state.mutex.unlock();
}

void Emulation::run(const Threadgroup& group) const {
  state.group = &group;
  state.has_faulted = false;
  std::fill_n(state.fibers.begin(), group.threads, Fiber{});
  // Lanes go forwards, backwards, or in steps of any odd length from anywhere.
  const uint64_t kind = group.order % 4, rest = group.order / 4;
  state.first_lane = kind == 0 ? 0 : kind == 1 ? kLanes - 1 : rest % kLanes;
  state.lane_step = kind == 0 ? 1 : kind == 1 ? kLanes - 1 : rest / kLanes % kLanes | 1;
  const uint32_t simdgroups = group.threads / kLanes, first = kind < 2 ? 0 : (rest >> 10) % simdgroups;
  do {
    for (uint32_t i = 0; i < simdgroups; ++i)
      run_simdgroup((first + (kind % 2 == 0 ? i : simdgroups - 1 - i)) % simdgroups);
    for (uint32_t i = 1; i < simdgroups; ++i) require_together(state.fibers[0], state.fibers[i * kLanes]);
  } while (state.fibers[0].stop != Stop::kEnd);
  state.group = nullptr;
}

// What metal_stdlib calls.
extern "C" {

uint32_t quern_emulator_lane() { return state.lane; }

void quern_emulator_barrier(bool is_threadgroup, const char* site) {
  if (BarrierWatch* watch = state.group->watch) {
    if (watch->removed == site) return;
    if (state.lane == 0 && !watch->met.contains(site)) watch->met.emplace(site);
  }
  stop_at(is_threadgroup ? Stop::kThreadgroup : Stop::kSimdgroup, site);
}

Exchange* quern_emulator_exchange(const void* value, const char* site) {
  Exchange* all = &state.exchanges[state.round % 2];
  std::memcpy(&all->values[state.lane], value, sizeof all->values[0]);
  stop_at(Stop::kSimdgroup, site);
  return all;
}

void quern_emulator_load(float* matrix, const float* from, uint64_t stride, bool turns, const char* site) {
  if (!leads(site, from, 2 * stride + (turns ? 1 : 0))) return;
  for (uint64_t row = 0; row < 8; ++row) {
    if (turns) {
      for (uint64_t column = 0; column < 8; ++column) matrix[8 * column + row] = from[row * stride + column];
    } else {
      std::memcpy(matrix + 8 * row, from + row * stride, 8 * sizeof(float));
    }
  }
}

void quern_emulator_store(const float* matrix, float* to, uint64_t stride, const char* site) {
  if (!leads(site, to, stride)) return;
  for (uint64_t row = 0; row < 8; ++row) std::memcpy(to + row * stride, matrix + 8 * row, 8 * sizeof(float));
}

// d = a b + c, where c may be null and d may be any of the others.
[[gnu::target("avx2,fma")]] void quern_emulator_multiply(float* d, const float* a, const float* b, const float* c,
                                                         const char* site) {
  if (!leads(site)) return;
  __m256 rows[8];
  for (int k = 0; k < 8; ++k) rows[k] = _mm256_loadu_ps(b + 8 * k);
  for (int i = 0; i < 8; ++i) {
    __m256 sums = c != nullptr ? _mm256_loadu_ps(c + 8 * i) : _mm256_setzero_ps();
    for (int k = 0; k < 8; ++k) sums = _mm256_fmadd_ps(_mm256_set1_ps(a[8 * i + k]), rows[k], sums);
    _mm256_storeu_ps(d + 8 * i, sums);
  }
}

}  // extern "C"

}  // namespace quern::metal
