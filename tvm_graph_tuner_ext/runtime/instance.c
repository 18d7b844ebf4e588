/* A model that is ready to be called. Each call under way has a session: an arena and a pool.
 *
 * Sessions are kept for later calls, whichever thread makes them. No lock guards them, since a
 * fork could leave one held.
 */
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20, MOST_THREADS = 4096 };

struct session {
  struct session *next;
  atomic_bool is_busy;
  char *mapping;
  size_t mapped_bytes;
  char *arena;
  uint64_t arena_bytes;
  struct pool *pool;
  bool has_sizes; /* whether `sizes` are those of the last call, which passed */
  int64_t sizes[];
};

struct model {
  _Atomic(struct session *) sessions;
  int threads;
  const char *weights;
  /* The file that the weights are mapped from, or -1, and what it was like when it was checked. */
  int file;
  _Atomic int64_t file_bytes;
  _Atomic int64_t file_nanoseconds;
};

static atomic_int open_instances;

static void unmap_arena(struct session *session) {
  if (session->mapping) munmap(session->mapping, session->mapped_bytes);
  session->mapping = NULL;
}

/* The arena grows to the largest call. Pages that cannot be touched lie on both sides of it. */
static bool map_arena(struct session *session, uint64_t bytes) {
  if (session->mapping && bytes <= session->arena_bytes) return true;
  if (bytes > SIZE_MAX / 2) return false;
  unmap_arena(session);
  size_t page = bytes >= HUGE_PAGE / 2 ? HUGE_PAGE : (size_t)sysconf(_SC_PAGESIZE);
  size_t whole = (bytes / page + 1) * page;
  char *mapping = mmap(NULL, whole + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return false;
  session->mapping = mapping;
  session->mapped_bytes = whole + 2 * page;
  session->arena = mapping + page - (uintptr_t)mapping % page;
  session->arena_bytes = whole;
  if (mprotect(session->arena, whole, PROT_READ | PROT_WRITE)) unmap_arena(session);
  if (session->mapping && page == HUGE_PAGE) madvise(session->arena, whole, MADV_HUGEPAGE);
  return session->mapping != NULL;
}

static struct session *new_session(int threads) {
  size_t table = the_program.open_size_count ? (size_t)the_program.size_count * sizeof(int64_t) : 0;
  struct session *session = calloc(1, sizeof *session + table);
  if (!session) return NULL;
  memcpy(session->sizes, the_program.constants, table);
  if ((session->pool = new_pool(threads))) return session;
  free(session);
  return NULL;
}

static struct session *take_session(model *instance) {
  struct session *session = atomic_load(&instance->sessions);
  while (session && atomic_exchange(&session->is_busy, true)) session = session->next;
  if (!session && (session = new_session(instance->threads))) {
    atomic_store(&session->is_busy, true);
    session->next = atomic_load(&instance->sessions);
    while (!atomic_compare_exchange_weak(&instance->sessions, &session->next, session)) continue;
  }
  return session;
}

static const int64_t *sizes_of(const struct session *session) {
  return the_program.open_size_count ? session->sizes : the_program.constants;
}

static void end_call(struct session *session) { atomic_store(&session->is_busy, false); }

/* A session with the sizes for inputs of those shapes, or NULL. Only open sizes need the shapes. */
static struct session *begin_call(model *instance, const int64_t *const *shapes) {
  struct session *session = take_session(instance);
  if (!session) {
    fail_for_memory();
    return NULL;
  }
  if (!the_program.open_size_count) return session;
  session->has_sizes = resolve_sizes(shapes, session->sizes, session->has_sizes) == 0;
  if (session->has_sizes) return session;
  end_call(session);
  return NULL;
}

/* `tensors` has the address of each input, then of each output. */
static int run_program(model *instance, struct session *session, void *const *tensors,
                       double *seconds) {
  const int64_t *sizes = sizes_of(session);
  uint64_t bytes = (uint64_t)sizes[the_program.arena_bytes];
  if (!map_arena(session, bytes)) return fail_for_memory();
  /* The call's part ends where the arena does, so that an access past it cannot go unseen. */
  char *arena = session->arena + (session->arena_bytes - bytes) / CACHE_LINE * CACHE_LINE;
  struct run run = {sizes, arena, instance->weights, tensors, seconds};
  int status = enter_pool(session->pool);
  double start = seconds ? seconds_now() : 0;
  if (status == 0) status = the_program.run(&run);
  if (seconds) seconds[0] = seconds_now() - start;
  leave_pool(session->pool, status != 0);
  return status;
}

static int smaller(int a, int b) { return a < b ? a : b; }

/* The caller has made sure that the code and the weights are whole. */
static model *open_instance(int threads, const char *weights) {
  if (threads < 0 || threads > MOST_THREADS) {
    fail("threads is %d; give a number from 1 to %d, or 0 for the tuned one", threads, MOST_THREADS);
    return NULL;
  }
  if (!has_worker_key) {
    fail("the process has no thread keys left; load fewer libraries");
    return NULL;
  }
  if (check_instructions(the_program.description.instructions)) return NULL;
  model *instance = calloc(1, sizeof *instance);
  if (!instance) {
    fail_for_memory();
    return NULL;
  }
  instance->threads = threads ? threads : smaller(the_program.description.threads, usable_cores());
  instance->weights = weights;
  instance->file = -1;
  atomic_fetch_add(&open_instances, 1);
  return instance;
}

/* A session stays if a call is under way in it, or was when this process was forked. */
static void close_instance(model *instance) {
  struct session *first = atomic_load(&instance->sessions);
  bool is_idle = true;
  for (struct session *session = first; session; session = session->next) {
    if (atomic_exchange(&session->is_busy, true)) {
      is_idle = false;
    } else {
      free_pool(session->pool);
      unmap_arena(session);
    }
  }
  if (!is_idle) return;
  while (first) {
    struct session *next = first->next;
    free(first);
    first = next;
  }
  free(instance);
  atomic_fetch_sub(&open_instances, 1);
}
