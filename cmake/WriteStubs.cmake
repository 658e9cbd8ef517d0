# A script for sgang_import_at_run_time(). For each function it writes a jump through a table, which
# comm/loader fills. A jump needs no signature, so no list has to be kept by hand.

execute_process(COMMAND "${NM}" --undefined-only "${ARCHIVE}" OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " U ${PATTERN}[A-Za-z0-9_]*" names "${listing}")
list(TRANSFORM names REPLACE " U " "")
list(REMOVE_DUPLICATES names)

set(table sgang_${LIBRARY}_imports)
set(offset 0)
foreach(name IN LISTS names)
  string(APPEND entries "    {.name = \"${name}\"},\n")
  string(APPEND jumps ".globl ${name}; .hidden ${name}; ${name}: jmp *${table}+${offset}(%rip)\n")
  math(EXPR offset "${offset} + 16")
endforeach()

file(WRITE "${OUTPUT}" "#include \"comm/loader/loader.h\"
static_assert(sizeof(sgang::comm::Import) == 16 && offsetof(sgang::comm::Import, address) == 0);
[[gnu::visibility(\"hidden\")]] sgang::comm::Import ${table}[] = {
${entries}};
// Before the other constructors, as if it were linked.
[[gnu::constructor(200)]] static void load() { sgang::comm::load_${LIBRARY}(${table}); }
asm(R\"(.pushsection .text
${jumps}.popsection)\");
")
