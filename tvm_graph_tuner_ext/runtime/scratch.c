/* A thread's working memory inside kernels. Blocks are kept, so a second call allocates none. */

struct block {
  struct block *next;
  void *data;
  uint64_t bytes;
  bool is_taken;
};

static void *take_scratch(struct block **list, uint64_t bytes) {
  while (*list && (*list)->is_taken) list = &(*list)->next;
  if (!*list && !(*list = calloc(1, sizeof **list))) return NULL;
  struct block *block = *list;
  if (!block->data || block->bytes < bytes) {
    free(block->data);
    if (bytes >= SIZE_MAX || posix_memalign(&block->data, CACHE_LINE, bytes + 1)) {
      block->data = NULL;
      return NULL;
    }
    block->bytes = bytes;
  }
  block->is_taken = true;
  return block->data;
}

static void return_scratch(struct block *list, const void *data) {
  while (list && list->data != data) list = list->next;
  if (list) list->is_taken = false;
}

/* A kernel that fails returns none of its blocks. */
static void return_all_scratch(struct block *list) {
  for (; list; list = list->next) list->is_taken = false;
}

static void free_scratch(struct block *list) {
  while (list) {
    struct block *next = list->next;
    free(list->data);
    free(list);
    list = next;
  }
}
