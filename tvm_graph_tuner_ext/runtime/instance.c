/* A model that is ready to be called. Each call under way has a session: an arena and a pool.
 *
 * Sessions are kept for later calls, whichever thread makes them. No lock guards them, since a
 * fork could leave one held.
 */

enum { MOST_THREADS = 4096 };

struct session {
  struct session *next;
  atomic_bool is_busy;
  _Atomic(pthread_t) holder; /* the thread that has yet to fetch its late outputs, or 0 */
  struct region arena;
  struct region *slots;
  struct pool *pool;
  struct run run; /* the latest */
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
  atomic_bool is_seeded;
  _Atomic uint64_t seed;
  _Atomic uint64_t calls;
  struct rival *rivals;
};

static atomic_int open_instances;

static bool has_open_sizes(void) { return the_program.open_size_count || the_program.measured_count; }

static struct session *new_session(int threads) {
  size_t table = has_open_sizes() ? (size_t)the_program.size_count * sizeof(int64_t) : 0;
  size_t slots = (size_t)the_program.slot_count * sizeof(struct region);
  struct session *session = calloc(1, sizeof *session + table + slots);
  if (!session) return NULL;
  memcpy(session->sizes, the_program.constants, table);
  session->slots = (struct region *)((char *)session->sizes + table);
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

/* A table with no open size is never written. */
static int64_t *sizes_of(struct session *session) {
  return has_open_sizes() ? session->sizes : (int64_t *)the_program.constants;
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

static void set_seed(model *instance, uint64_t seed) {
  atomic_store(&instance->seed, seed);
  atomic_store(&instance->calls, 0);
  atomic_store(&instance->is_seeded, true);
}

/* Unless it was given, it differs in each process that is forked from this one. */
static uint64_t seed_of(model *instance) {
  bool is_shared = !atomic_load(&instance->is_seeded) && atomic_load(&forks);
  return atomic_load(&instance->seed) ^ (is_shared ? (uint64_t)getpid() << 32 : 0);
}

/* `tensors` has the address of each input, then of each output unless those are late. */
static int run_program(model *instance, struct session *session, void *const *tensors,
                       double *seconds) {
  int64_t *sizes = sizes_of(session);
  if (reserve_region(&session->arena, (uint64_t)sizes[the_program.arena_bytes])) return -1;
  session->run = (struct run){
      .sizes = sizes,
      .arena = session->arena.tensor,
      .slots = session->slots,
      .weights = instance->weights,
      .tensors = tensors,
      .rivals = instance->rivals,
      .seconds = seconds,
  };
  if (the_program.is_random) {
    session->run.entropy[0] = seed_of(instance);
    session->run.entropy[1] = atomic_fetch_add(&instance->calls, 1);
  }
  int status = enter_pool(session->pool);
  double start = seconds ? seconds_now() : 0;
  if (status == 0) status = the_program.run(&session->run);
  if (seconds) seconds[0] = seconds_now() - start;
  leave_pool(session->pool, status != 0);
  return status;
}

/* Fills the outputs: by a run, or if they are late, from the run that has told their sizes. */
static int deliver(model *instance, struct session *session, void *const *tensors, double *seconds) {
  if (!the_program.has_late_outputs) return run_program(instance, session, tensors, seconds);
  const model_description *own = &the_program.description;
  session->run.tensors = tensors;
  for (int i = own->input_count; i < own->input_count + own->output_count; i++) {
    size_t bytes = bytes_of(session->sizes, &the_program.ends[i]);
    if (bytes) memcpy(tensors[i], address_of(&session->run, &the_program.ends[i]), bytes);
  }
  return 0;
}

/* Python and TVM ask for the sizes of the outputs, allocate those, and then call again. Between
 * the two, a thread holds the session in which its late outputs lie. */

static struct session *take_held_session(model *instance) {
  struct session *session = atomic_load(&instance->sessions);
  while (session && atomic_load(&session->holder) != pthread_self()) session = session->next;
  if (session) atomic_store(&session->holder, 0);
  return session;
}

/* Writes the sizes of all the outputs' axes in a row, and ends the call. */
static int tell_sizes(model *instance, struct session *session, void *const *inputs, double *seconds,
                      int64_t *axes) {
  struct session *abandoned = take_held_session(instance);
  if (abandoned) end_call(abandoned);
  int status = the_program.has_late_outputs ? run_program(instance, session, inputs, seconds) : 0;
  const model_description *own = &the_program.description;
  for (int i = own->input_count; i < own->input_count + own->output_count; i++) {
    const struct operand *output = &the_program.ends[i];
    for (int axis = 0; axis < output->rank; axis++) *axes++ = sizes_of(session)[output->shape + axis];
  }
  if (status == 0 && the_program.has_late_outputs) {
    atomic_store(&session->holder, pthread_self());
  } else {
    end_call(session);
  }
  return status;
}

/* The session for `deliver`, after `tell_sizes`. */
static struct session *resume_call(model *instance, const int64_t *const *shapes) {
  if (!the_program.has_late_outputs) return begin_call(instance, shapes);
  struct session *session = take_held_session(instance);
  if (!session) fail("the sizes of the outputs depend on the data; ask for them first");
  return session;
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
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  instance->seed = ((uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec) ^ (uintptr_t)instance << 20;
  atomic_fetch_add(&open_instances, 1);
  return instance;
}

/* A session stays if a call is under way in it, or was when this process was forked. */
static void close_instance(model *instance) {
  struct session *first = atomic_load(&instance->sessions);
  bool is_idle = true;
  for (struct session *session = first; session; session = session->next) {
    if (atomic_exchange(&session->is_busy, true) && !atomic_exchange(&session->holder, 0)) {
      is_idle = false;
    } else {
      free_pool(session->pool);
      unmap_region(&session->arena);
      for (int i = 0; i < the_program.slot_count; i++) unmap_region(&session->slots[i]);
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
