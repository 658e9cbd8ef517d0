#include "scheduler.h"

#include <cxxabi.h>

#include <utility>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

namespace sgang::simulation {
namespace {

constexpr size_t stack_size = size_t{256} << 10;
std::vector<std::vector<char>> spare_stacks;
Fiber* starting = nullptr;

// AddressSanitizer must be told of each change of stack.
#ifdef __SANITIZE_ADDRESS__
const auto leaving_for = __sanitizer_start_switch_fiber;
const auto arrived_from = __sanitizer_finish_switch_fiber;
#else
void leaving_for(void**, const void*, size_t) {}
void arrived_from(void*, const void**, size_t*) {}
#endif

}  // namespace

void Scheduler::after(Ms delay, std::function<void()> work) {
  if (free_.empty()) {
    free_.push_back(work_.size());
    work_.emplace_back();
  }
  work_[free_.back()] = std::move(work);
  due_.push({now_ + delay, order_++, free_.back()});
  free_.pop_back();
}

bool Scheduler::step() {
  if (due_.empty()) return false;
  const Entry next = due_.top();
  due_.pop();
  now_ = next.time;
  const std::function<void()> work = std::move(work_[next.place]);
  free_.push_back(next.place);
  work();
  return true;
}

Fiber::Fiber(Scheduler& scheduler, std::function<void(Fiber&)> body)
    : scheduler_(scheduler), body_(std::move(body)) {
  if (spare_stacks.empty()) spare_stacks.emplace_back(stack_size);
  stack_ = std::move(spare_stacks.back());
  spare_stacks.pop_back();
  ::getcontext(&own_);
  own_.uc_stack = {.ss_sp = stack_.data(), .ss_size = stack_.size()};
  ::makecontext(&own_, enter, 0);
  scheduler_.after(0, [this] { resume(); });
}

Fiber::~Fiber() {
  killed_ = true;
  try {
    if (!done_) resume();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the schedule is over
  }
  spare_stacks.push_back(std::move(stack_));
}

void Fiber::enter() {
  Fiber& self = *starting;
  arrived_from(nullptr, &self.caller_stack_, &self.caller_stack_size_);
  try {
    if (!self.killed_) self.body_(self);
  } catch (const Killed&) {  // NOLINT(bugprone-empty-catch): its stack has been unwound
  } catch (...) {
    self.error_ = std::current_exception();
  }
  self.done_ = true;
  leaving_for(nullptr, self.caller_stack_, self.caller_stack_size_);
  ::setcontext(&self.caller_);
}

void Fiber::resume() {
  auto& current = *reinterpret_cast<Exceptions*>(abi::__cxa_get_globals());
  starting = this;
  void* saved = nullptr;
  std::swap(current, exceptions_);
  leaving_for(&saved, stack_.data(), stack_.size());
  ::swapcontext(&caller_, &own_);
  arrived_from(saved, nullptr, nullptr);
  std::swap(current, exceptions_);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Fiber::yield() {
  void* saved = nullptr;
  leaving_for(&saved, caller_stack_, caller_stack_size_);
  ::swapcontext(&own_, &caller_);
  arrived_from(saved, &caller_stack_, &caller_stack_size_);
}

void Fiber::sleep(Ms time) {
  if (!killed_) {
    scheduler_.after(time, [this] { resume(); });
    yield();
  }
  if (killed_) throw Killed{};  // NOLINT(bugprone-std-exception-baseclass): no handler may take it
}

}  // namespace sgang::simulation
