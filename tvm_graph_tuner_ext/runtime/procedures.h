/* The ops that are no nest of loops. Each is called as a generated loop is, and graph/ops/dynamic.py
 * tells its tensors. */
#include <stdint.h>
#include <string.h>

#define PROCEDURE(name) \
  static inline void name(void *const *tensors, const int64_t *sizes, int part, int parts)

PROCEDURE(select_true) {
  (void)part, (void)parts;
  const uint8_t *flags = tensors[0];
  int64_t *result = tensors[1], *places = result + 1, count = 0;
  for (int64_t i = 0, total = sizes[0]; i < total; i++) {
    places[count] = i;
    count += flags[i] != 0;
  }
  result[0] = count;
}

/* A key is greater for a higher score, and among equal scores for an earlier place. */
static inline uint64_t key_of(float score, int64_t place) {
  uint32_t bits = score != score ? 0x7fc00000 : bits_of_float(score + 0.0f); /* one NaN, one zero */
  return (uint64_t)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | (uint32_t)~place;
}

static inline void sink(uint64_t *heap, int64_t count, int64_t at, uint64_t key) {
  for (int64_t child = 2 * at + 1; child < count; at = child, child = 2 * at + 1) {
    child += child + 1 < count && heap[child + 1] > heap[child];
    if (key > heap[child]) break;
    heap[at] = heap[child];
  }
  heap[at] = key;
}

static inline void make_heap(uint64_t *keys, int64_t count) {
  for (int64_t at = count / 2; at--;) sink(keys, count, at, keys[at]);
}

static inline uint64_t take_greatest(uint64_t *heap, int64_t count) {
  uint64_t greatest = heap[0];
  sink(heap, count - 1, 0, heap[count - 1]);
  return greatest;
}

/* A quicksort that puts only the `wanted` least of some distinct keys in order. Where its pivots
 * keep failing, a heap takes over. */
static inline void sort_least(uint64_t *keys, int64_t count, int64_t wanted, int tries) {
  while (wanted > 0 && count > 8 && tries-- > 0) {
    uint64_t a = keys[count / 4], b = keys[count / 2], c = keys[count - count / 4];
    uint64_t pivot = (a < b) == (b < c) ? b : (b < a) == (a < c) ? a : c;
    int64_t below = 0;
    for (int64_t i = 0; i < count; i++) { /* with no branch to predict */
      uint64_t key = keys[i];
      keys[i] = keys[below];
      keys[below] = key;
      below += key < pivot;
    }
    sort_least(keys, below, wanted, tries);
    keys += below, count -= below, wanted -= below;
  }
  if (wanted <= 0) return;
  make_heap(keys, count);
  for (; count > 1; count--) {
    uint64_t greatest = take_greatest(keys, count);
    keys[count - 1] = greatest;
  }
}

/* The first places of an argsort of each row of floats. The rest of the row is scratch. */
PROCEDURE(sort_floats) {
  int64_t rows = sizes[0], length = sizes[1], wanted = sizes[2], is_down = sizes[3];
  for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
    const float *numbers = (const float *)tensors[0] + row * length;
    uint64_t *keys = (uint64_t *)tensors[1] + row * length;
    uint64_t flipped = is_down ? UINT64_MAX : UINT32_MAX;
    for (int64_t i = 0; i < length; i++) keys[i] = key_of(numbers[i], i) ^ flipped;
    sort_least(keys, length, wanted, 64);
    for (int64_t i = 0; i < length; i++) keys[i] &= UINT32_MAX;
  }
}

/* Non-maximum suppression. */

struct box {
  float low[2], high[2];
};

static inline struct box box_of(const float *numbers, int is_centred) {
  struct box box;
  for (int axis = 0; axis < 2; axis++) {
    float a = numbers[axis], b = numbers[axis + 2];
    box.low[axis] = is_centred ? a - b / 2 : a < b ? a : b;
    box.high[axis] = is_centred ? a + b / 2 : a < b ? b : a;
  }
  return box;
}

/* Whether the box overlaps one of the kept ones by more than the threshold. Their corners lie in
 * four rows of `room` floats. */
static inline int is_suppressed(struct box box, const float *kept, int64_t room, int64_t count,
                                float threshold) {
  enum { BLOCK = 32 };
  float area = (box.high[0] - box.low[0]) * (box.high[1] - box.low[1]);
  for (int64_t start = 0; start < count; start += BLOCK) {
    int overlaps = 0;
    for (int64_t i = start, end = start + BLOCK < count ? start + BLOCK : count; i < end; i++) {
      float sides[2], own_area = 1;
      for (int axis = 0; axis < 2; axis++) {
        float low = kept[axis * room + i], high = kept[(axis + 2) * room + i];
        own_area *= high - low;
        sides[axis] = (high < box.high[axis] ? high : box.high[axis]) -
                      (low > box.low[axis] ? low : box.low[axis]);
      }
      float shared = sides[0] * sides[1];
      overlaps |= (sides[0] > 0) & (sides[1] > 0) & (shared / (area + own_area - shared) > threshold);
    }
    if (overlaps) return 1;
  }
  return 0;
}

/* Makes a heap of the boxes whose scores are above `least`, or of all if that is NaN. */
static inline int64_t heap_of_candidates(const float *scores, int64_t boxes, float least,
                                         uint64_t *heap) {
  enum { BLOCK = 64 };
  int takes_all = least != least;
  int64_t count = 0;
  for (int64_t start = 0; start < boxes; start += BLOCK) {
    int64_t end = start + BLOCK < boxes ? start + BLOCK : boxes;
    int has_any = takes_all;
    for (int64_t i = start; i < end; i++) has_any |= scores[i] > least;
    for (int64_t i = start; has_any && i < end; i++) {
      if (takes_all || scores[i] > least) heap[count++] = key_of(scores[i], i);
    }
  }
  make_heap(heap, count);
  return count;
}

PROCEDURE(suppress_boxes) {
  (void)part, (void)parts;
  int64_t images = sizes[0], classes = sizes[1], boxes = sizes[2], most = sizes[3];
  const float *corners = tensors[0], *scores = tensors[1];
  int64_t limit = *(const int64_t *)tensors[2];
  float overlap = *(const float *)tensors[3], least = *(const float *)tensors[4];
  int64_t *result = tensors[5], *places = result + 1 + 3 * boxes, total = 0;
  uint64_t *heap = (uint64_t *)(result + 1);
  float *kept = (float *)(heap + boxes);
  for (int64_t row = 0; row < images * classes; row++) {
    int64_t left = heap_of_candidates(scores + row * boxes, boxes, least, heap);
    for (int64_t count = 0; left > 0 && count < most && count < limit;) {
      int64_t best = (uint32_t)~take_greatest(heap, left--);
      struct box box = box_of(corners + (row / classes * boxes + best) * 4, (int)sizes[4]);
      if (is_suppressed(box, kept, boxes, count, overlap)) continue;
      for (int axis = 0; axis < 2; axis++) {
        kept[axis * boxes + count] = box.low[axis];
        kept[(axis + 2) * boxes + count] = box.high[axis];
      }
      count++;
      places[total++] = row * boxes + best;
    }
  }
  result[0] = total;
}

/* From memory, a core copies several streams faster than one. */
static inline void copy_in_streams(char *target, const char *source, int64_t bytes) {
  enum { STREAMS = 4, LINE = 64 };
  int64_t length = bytes / (STREAMS * LINE) * LINE;
  for (int64_t line = 0; line < length; line += LINE) {
    for (int stream = 0; stream < STREAMS; stream++) {
      int64_t at = stream * length + line;
      memcpy(target + at, source + at, LINE);
    }
  }
  memcpy(target + STREAMS * length, source + STREAMS * length, bytes - STREAMS * length);
}

/* A check before it has refused a start that leaves no room for the new rows. */
PROCEDURE(update_cache) {
  int64_t planes = sizes[0] * sizes[1], heads = sizes[1];
  int64_t before = sizes[2], added = sizes[3], after = sizes[4], row = sizes[5], clears = sizes[6];
  const int64_t *starts = tensors[2];
  for (int64_t plane = planes * part / parts; plane < planes * (part + 1) / parts; plane++) {
    const char *old = (const char *)tensors[0] + plane * before * row;
    char *new = (char *)tensors[3] + plane * after * row;
    int64_t start = starts[plane / heads];
    if (start < 0 || start + added > after) continue;
    if (tensors[0] != tensors[3]) {
      int64_t copied = clears && start < before ? start : before < after ? before : after;
      if (copied) copy_in_streams(new, old, copied * row);
      memset(new + copied * row, 0, (after - copied) * row);
    }
    if (added) memcpy(new + start * row, (const char *)tensors[1] + plane * added * row, added * row);
  }
}

PROCEDURE(slide_cache) {
  int64_t planes = sizes[0] * sizes[1], heads = sizes[1];
  int64_t capacity = sizes[2], added = sizes[3], row = sizes[4];
  for (int64_t plane = planes * part / parts; plane < planes * (part + 1) / parts; plane++) {
    const int64_t *counts = (const int64_t *)tensors[2] + 3 * (plane / heads);
    int64_t held = counts[0], dropped = counts[1], kept = counts[2];
    if (held < 0 || held > capacity || kept < 0 || kept > capacity) continue;
    if (dropped < 0 || dropped + kept > held + added) continue;
    const char *old = (const char *)tensors[0] + plane * capacity * row;
    const char *new = (const char *)tensors[1] + plane * added * row;
    char *result = (char *)tensors[3] + plane * capacity * row;
    int64_t staying = held < dropped ? 0 : held - dropped < kept ? held - dropped : kept;
    if (staying && result != old + dropped * row) memmove(result, old + dropped * row, staying * row);
    if (kept > staying)
      memcpy(result + staying * row, new + (dropped + staying - held) * row, (kept - staying) * row);
    if (result != old) memset(result + kept * row, 0, (capacity - kept) * row);
  }
}
