/* The memory of the arena and of each slot. It grows to the largest call, and pages that cannot be
 * touched lie on both sides of it. */
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

struct region {
  char *mapping;
  size_t mapped_bytes;
  char *start;
  uint64_t bytes;
  char *tensor; /* where the part that is in use begins */
};

static void unmap_region(struct region *region) {
  if (region->mapping) munmap(region->mapping, region->mapped_bytes);
  *region = (struct region){0};
}

/* Its first `kept` bytes stay as they are. */
static bool grow_region(struct region *region, uint64_t bytes, size_t kept) {
  if (region->mapping && bytes <= region->bytes) return true;
  if (bytes > SIZE_MAX / 4) return false;
  if (kept) bytes *= 2;
  size_t page = bytes >= HUGE_PAGE / 2 ? HUGE_PAGE : (size_t)sysconf(_SC_PAGESIZE);
  struct region grown = {.bytes = (bytes / page + 1) * page};
  grown.mapped_bytes = grown.bytes + 2 * page;
  grown.mapping = mmap(NULL, grown.mapped_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (grown.mapping == MAP_FAILED) return false;
  grown.start = grown.mapping + page - (uintptr_t)grown.mapping % page;
  if (mprotect(grown.start, grown.bytes, PROT_READ | PROT_WRITE)) {
    unmap_region(&grown);
    return false;
  }
  if (page == HUGE_PAGE) madvise(grown.start, grown.bytes, MADV_HUGEPAGE);
  if (kept) memcpy(grown.start, region->start, kept);
  unmap_region(region);
  *region = grown;
  return true;
}

/* The part in use ends where the region does, so that an access past it cannot go unseen. */
static int reserve_region(struct region *region, uint64_t bytes) {
  if (!grow_region(region, bytes, 0)) return fail_for_memory();
  region->tensor = region->start + (region->bytes - bytes) / CACHE_LINE * CACHE_LINE;
  return 0;
}
