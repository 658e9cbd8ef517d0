// Preloaded, it prints at exit how much searching, comparing and allocating the process has done.

#include <stddef.h>
#include <stdio.h>

void* __libc_malloc(size_t size);

static unsigned long long work;

void* malloc(size_t size) {
  work += 1 + size / 64;
  return __libc_malloc(size);
}

void* memchr(const void* memory, int wanted, size_t size) {
  const volatile unsigned char* bytes = memory;
  size_t at = 0;
  while (at < size && bytes[at] != (unsigned char)wanted) ++at;
  work += 1 + at / 64;
  return at < size ? (unsigned char*)memory + at : NULL;
}

int memcmp(const void* one, const void* other, size_t size) {
  const volatile unsigned char* first = one;
  const volatile unsigned char* second = other;
  size_t at = 0;
  while (at < size && first[at] == second[at]) ++at;
  work += 1 + at / 64;
  return at < size ? first[at] - second[at] : 0;
}

__attribute__((destructor)) static void report(void) { fprintf(stderr, "work: %llu\n", work); }
