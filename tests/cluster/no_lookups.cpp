// Preloaded into a rank: aborts it if it asks for the address of any name.

#include <netdb.h>

#include <cstdlib>

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int getaddrinfo(const char* /*name*/, const char* /*service*/, const addrinfo* /*hints*/,
                           addrinfo** /*result*/) {
  std::abort();
}
extern "C" hostent* gethostbyname(const char* /*name*/) { std::abort(); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
