#pragma once

// The edge checks what C has passed, and turns exceptions into statuses.

#include "engine/capi/sum.h"

struct sgang_group : sgang::capi::Group {
  using Group::Group;
};
struct sgang_sum : sgang::capi::Sum {
  using Sum::Sum;
};

namespace sgang::capi::edge {

inline thread_local std::string last_error;

template <typename Work>
sgang_status guarded(const Work& work) {
  const auto fail = [](const std::exception& error, sgang_status status) {
    last_error = error.what();
    return status;
  };
  try {
    if constexpr (std::is_void_v<decltype(work())>) {
      work();
      return SGANG_OK;
    } else {
      return work();
    }
  } catch (const comm::Broken& error) {
    return fail(error, SGANG_BROKEN);
  } catch (const InputError& error) {
    return fail(error, SGANG_BAD_INPUT);
  } catch (const std::exception& error) {
    return fail(error, SGANG_FAILED);
  }
}

template <typename T>
T& given(T* pointer) {
  if (pointer == nullptr) throw InputError("an argument is null");
  return *pointer;
}

template <typename Work>
sgang_status operating(Group* group, const Work& work) {
  return guarded([&] { given(group).operate(work); });
}

}  // namespace sgang::capi::edge
