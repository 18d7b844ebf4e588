/* The threads that share a call's parallel loops. They spin briefly, and then sleep.
 *
 * A loop has one task for each thread, and the caller has the first. It then takes any task that
 * its thread has not begun, so a thread that sleeps or has lost its core delays nothing.
 */
#include <linux/futex.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>

static const double SPIN_IN_CALL = 5e-3, SPIN_AFTER_CALL = 2e-4; /* seconds */
enum { PAUSES_PER_YIELD = 256 };
#ifdef __aarch64__
static const bool CORES_MAY_DIFFER = true;
#else
static const bool CORES_MAY_DIFFER = false;
#endif

struct worker {
  _Alignas(CACHE_LINE) atomic_uint claimed; /* the last loop whose task here was begun */
  _Alignas(CACHE_LINE) struct pool *pool;
  struct block *scratch;
  bool is_in_task;
  bool works_alone; /* in a call that is too short to share */
  pthread_t thread;
};

struct pool {
  _Alignas(CACHE_LINE) atomic_uint loop; /* counts the loops */
  parallel_task *task;
  void *closure;
  atomic_bool is_in_call;
  atomic_bool is_stopping;
  _Alignas(CACHE_LINE) atomic_int unfinished;
  atomic_bool has_failed;
  _Alignas(CACHE_LINE) atomic_int sleepers;
  int size;
  int started;     /* the threads that run, without the caller */
  unsigned forks;  /* before they were started */
  struct worker workers[];
};

static pthread_key_t worker_key; /* TVM's hooks take no context */
static bool has_worker_key;
static atomic_uint forks;

/* In the child, which has none of its parent's threads. */
static void count_fork(void) { atomic_fetch_add(&forks, 1); }

static double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* One turn of a spin. Gives whether it let other threads have the core. */
static bool relax(unsigned turn) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb"); /* yield does nothing on most cores */
#endif
  if (turn % PAUSES_PER_YIELD) return false;
  sched_yield();
  return true;
}

static void announce_loop(struct pool *pool) {
  atomic_fetch_add(&pool->loop, 1);
  if (atomic_load(&pool->sleepers)) {
    syscall(SYS_futex, &pool->loop, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
  }
}

static unsigned await_loop(struct pool *pool, unsigned seen) {
  double since = 0;
  for (unsigned turn = 1;; turn++) {
    unsigned loop = atomic_load(&pool->loop);
    if (loop != seen) return loop;
    if (!relax(turn)) continue;
    double now = seconds_now();
    if (since == 0) since = now;
    if (now - since > (atomic_load(&pool->is_in_call) ? SPIN_IN_CALL : SPIN_AFTER_CALL)) {
      atomic_fetch_add(&pool->sleepers, 1);
      syscall(SYS_futex, &pool->loop, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
      atomic_fetch_sub(&pool->sleepers, 1);
    }
  }
}

static void run_task(struct worker *self, int number) {
  struct pool *pool = self->pool;
  struct task_group group = {NULL, pool->size};
  self->is_in_task = true;
  if (pool->task(number, &group, pool->closure)) atomic_store(&pool->has_failed, true);
  self->is_in_task = false;
}

/* Each task of each loop is claimed exactly once, so a thread that is late claims nothing. */
static void run_if_unclaimed(struct worker *self, int number, unsigned loop) {
  struct pool *pool = self->pool;
  atomic_uint *claimed = &pool->workers[number].claimed;
  unsigned before = loop - 1;
  if (atomic_load(claimed) == before && atomic_compare_exchange_strong(claimed, &before, loop)) {
    run_task(self, number);
    atomic_fetch_sub(&pool->unfinished, 1);
  }
}

static void *serve(void *worker) {
  struct worker *self = worker;
  struct pool *pool = self->pool;
  if (pthread_setspecific(worker_key, self)) return NULL;
  for (unsigned loop = 0; !atomic_load(&pool->is_stopping);) {
    loop = await_loop(pool, loop);
    if (!atomic_load(&pool->is_stopping)) run_if_unclaimed(self, (int)(self - pool->workers), loop);
  }
  return NULL;
}

static int run_parallel_loop(parallel_task *task, void *closure, int wanted_tasks) {
  (void)wanted_tasks; /* a task divides the loop by the count that it is told */
  struct worker *self = pthread_getspecific(worker_key);
  struct pool *pool = self->pool;
  if (pool->size == 1 || self->is_in_task || self->works_alone) {
    struct task_group alone = {NULL, 1};
    return task(0, &alone, closure);
  }
  pool->task = task;
  pool->closure = closure;
  atomic_store_explicit(&pool->unfinished, pool->size - 1, memory_order_relaxed);
  unsigned loop = atomic_load(&pool->loop) + 1;
  announce_loop(pool);
  run_task(self, 0);
  for (int number = 1; number < pool->size; number++) run_if_unclaimed(self, number, loop);
  for (unsigned turn = 1; atomic_load(&pool->unfinished); turn++) relax(turn);
  return atomic_load(&pool->has_failed) ? -1 : 0;
}

static void set_works_alone(bool is_alone) {
  struct worker *self = pthread_getspecific(worker_key);
  self->works_alone = is_alone;
}

static struct pool *new_pool(int size) {
  size_t bytes = sizeof(struct pool) + (size_t)size * sizeof(struct worker);
  struct pool *pool = aligned_alloc(CACHE_LINE, bytes);
  if (!pool) return NULL;
  memset(pool, 0, bytes);
  pool->size = size;
  for (int i = 0; i < size; i++) pool->workers[i].pool = pool;
  return pool;
}

static void forget_parents_threads(struct pool *pool) {
  if (pool->forks == atomic_load(&forks)) return;
  pool->forks = atomic_load(&forks);
  pool->started = 0;
  atomic_store(&pool->sleepers, 0);
}

/* If the system refuses a thread, the caller runs its tasks. */
static void start_threads(struct pool *pool) {
  cpu_set_t big; /* tasks are equal, so one on a little core would hold up the rest */
  bool keeps_to_big = CORES_MAY_DIFFER && find_big_cores(&big) >= pool->size;
  sigset_t all, before; /* signals are for the host's own threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  while (pool->started < pool->size - 1) {
    struct worker *worker = &pool->workers[pool->started + 1];
    if (pthread_create(&worker->thread, NULL, serve, worker)) break;
    if (keeps_to_big) pthread_setaffinity_np(worker->thread, sizeof big, &big);
    pool->started++;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static int enter_pool(struct pool *pool) {
  if (pthread_setspecific(worker_key, &pool->workers[0])) return fail_for_memory();
  forget_parents_threads(pool);
  atomic_store(&pool->is_in_call, true);
  if (pool->started < pool->size - 1) start_threads(pool);
  return 0;
}

static void leave_pool(struct pool *pool, bool has_failed) {
  atomic_store(&pool->is_in_call, false);
  if (!has_failed) return;
  atomic_store(&pool->has_failed, false);
  for (int i = 0; i < pool->size; i++) return_all_scratch(pool->workers[i].scratch);
}

static void free_pool(struct pool *pool) {
  forget_parents_threads(pool);
  atomic_store(&pool->is_stopping, true);
  announce_loop(pool);
  for (int i = 1; i <= pool->started; i++) pthread_join(pool->workers[i].thread, NULL);
  for (int i = 0; i < pool->size; i++) free_scratch(pool->workers[i].scratch);
  free(pool);
}

static void *allocate_workspace(int device, int id, uint64_t bytes, int kind, int bits) {
  (void)device, (void)id, (void)kind, (void)bits;
  struct worker *self = pthread_getspecific(worker_key);
  return take_scratch(&self->scratch, bytes);
}

static int free_workspace(int device, int id, void *data) {
  (void)device, (void)id;
  struct worker *self = pthread_getspecific(worker_key);
  return_scratch(self->scratch, data);
  return 0;
}

/* Compiled code calls through these. They are not exported, or TVM's loader would replace them. */
int (*__TVMBackendParallelLaunch)(parallel_task *, void *, int) = run_parallel_loop;
void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = allocate_workspace;
int (*__TVMBackendFreeWorkspace)(int, int, void *) = free_workspace;
