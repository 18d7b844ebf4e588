/* Whether this CPU has the instruction sets that the kernels use. The names are Linux's. */
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* The registers that the operating system must save, as XCR0 lists them. */
enum { SAVES_YMM = 0x6, SAVES_ZMM = 0xe6 };

static const struct instruction_set {
  const char *name;
  unsigned leaf, subleaf, word, bit, saved;
} instruction_sets[] = {
    {"ssse3", 1, 0, ECX, 9, 0},
    {"fma", 1, 0, ECX, 12, SAVES_YMM},
    {"sse4_1", 1, 0, ECX, 19, 0},
    {"sse4_2", 1, 0, ECX, 20, 0},
    {"avx", 1, 0, ECX, 28, SAVES_YMM},
    {"f16c", 1, 0, ECX, 29, SAVES_YMM},
    {"avx2", 7, 0, EBX, 5, SAVES_YMM},
    {"bmi2", 7, 0, EBX, 8, 0},
    {"avx512f", 7, 0, EBX, 16, SAVES_ZMM},
    {"avx512dq", 7, 0, EBX, 17, SAVES_ZMM},
    {"avx512bw", 7, 0, EBX, 30, SAVES_ZMM},
    {"avx512vl", 7, 0, EBX, 31, SAVES_ZMM},
    {"avx512vbmi", 7, 0, ECX, 1, SAVES_ZMM},
    {"avx512_vbmi2", 7, 0, ECX, 6, SAVES_ZMM},
    {"avx512_vnni", 7, 0, ECX, 11, SAVES_ZMM},
    {"avx512_fp16", 7, 0, EDX, 23, SAVES_ZMM},
    {"avx_vnni", 7, 1, EAX, 4, SAVES_YMM},
    {"avx512_bf16", 7, 1, EAX, 5, SAVES_ZMM},
    {"sse4a", 0x80000001, 0, ECX, 6, 0},
    {"xop", 0x80000001, 0, ECX, 11, SAVES_YMM},
    {"fma4", 0x80000001, 0, ECX, 16, SAVES_YMM},
};

static bool has_cpuid_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
  unsigned words[4];
  if (!__get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX])) {
    return false;
  }
  return words[word] >> bit & 1;
}

static unsigned saved_registers(void) {
  enum { OSXSAVE = 27 };
  unsigned low = 0, high = 0;
  if (has_cpuid_bit(1, 0, ECX, OSXSAVE)) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

static bool cpu_has(const struct instruction_set *set) {
  return has_cpuid_bit(set->leaf, set->subleaf, set->word, set->bit) &&
         (saved_registers() & set->saved) == set->saved;
}

#else
#include <sys/auxv.h>

/* The bits are AArch64's. A library for any other architecture lists no sets. */
static const struct instruction_set {
  const char *name;
  unsigned long word, bit;
} instruction_sets[] = {
    {"asimdhp", AT_HWCAP, 10}, {"asimddp", AT_HWCAP, 20}, {"sve", AT_HWCAP, 22},
    {"sve2", AT_HWCAP2, 1},    {"i8mm", AT_HWCAP2, 13},   {"bf16", AT_HWCAP2, 14},
};

static bool cpu_has(const struct instruction_set *set) {
  return getauxval(set->word) >> set->bit & 1;
}

#endif

static bool cpu_has_named(const char *name, size_t length) {
  for (size_t i = 0; i < COUNT_OF(instruction_sets); i++) {
    const struct instruction_set *set = &instruction_sets[i];
    if (strlen(set->name) == length && !memcmp(set->name, name, length)) return cpu_has(set);
  }
  return false;
}

static int check_instructions(const char *names) {
  while (*(names += strspn(names, " "))) {
    size_t length = strcspn(names, " ");
    if (!cpu_has_named(names, length)) {
      return fail("the model uses instructions that this CPU lacks (%.*s); tune again for this CPU",
                  (int)length, names);
    }
    names += length;
  }
  return 0;
}
