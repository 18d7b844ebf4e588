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
  struct pool *pool;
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

static bool map_arena(struct session *session) {
  uint64_t bytes = the_program.arena_bytes;
  if (bytes > SIZE_MAX / 2) return false;
  size_t alignment = bytes >= HUGE_PAGE / 2 ? HUGE_PAGE : CACHE_LINE;
  size_t whole = (bytes + alignment - 1) / alignment * alignment;
  session->mapped_bytes = whole + alignment;
  session->mapping = mmap(NULL, session->mapped_bytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (session->mapping == MAP_FAILED) return false;
  session->arena = session->mapping + -(uintptr_t)session->mapping % alignment;
  if (alignment == HUGE_PAGE) madvise(session->arena, whole, MADV_HUGEPAGE);
  return true;
}

static struct session *new_session(int threads) {
  struct session *session = calloc(1, sizeof *session);
  if (!session) return NULL;
  if (map_arena(session)) {
    if ((session->pool = new_pool(threads))) return session;
    munmap(session->mapping, session->mapped_bytes);
  }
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

/* `tensors` has the address of each input, then of each output. */
static int run_program(model *instance, void *const *tensors, double *seconds) {
  struct session *session = take_session(instance);
  if (!session) return fail_for_memory();
  struct run run = {session->arena, instance->weights, tensors, seconds};
  int status = enter_pool(session->pool);
  double start = seconds ? seconds_now() : 0;
  if (status == 0) status = the_program.run(&run);
  if (seconds) seconds[0] = seconds_now() - start;
  leave_pool(session->pool, status != 0);
  atomic_store(&session->is_busy, false);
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
      munmap(session->mapping, session->mapped_bytes);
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
