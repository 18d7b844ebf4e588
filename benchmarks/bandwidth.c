/* Reads memory in some streams at once. One word of each cache line fetches all of it. */
#define WORDS_IN_LINE (64 / sizeof(long))

long read_all(const long *memory, long lines, long streams, long ahead) {
    long total = 0;
    long length = lines / streams;
    for (long i = 0; i < length; i++) {
        for (long stream = 0; stream < streams; stream++) {
            const long *line = memory + (stream * length + i) * WORDS_IN_LINE;
            if (ahead) __builtin_prefetch(line + ahead * WORDS_IN_LINE);
            total ^= *line;
        }
    }
    return total;
}
