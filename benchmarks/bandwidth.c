/* Reads memory in some streams at once, and does next to nothing with it. */
typedef long vector __attribute__((vector_size(64)));

long read_all(const vector *memory, long lines, long streams, long ahead) {
    vector total = {0};
    long length = lines / streams;
    for (long i = 0; i < length; i++) {
        for (long stream = 0; stream < streams; stream++) {
            const vector *line = memory + stream * length + i;
            if (ahead) __builtin_prefetch(line + ahead);
            total ^= *line;
        }
    }
    return total[0] ^ total[1] ^ total[2] ^ total[3] ^ total[4] ^ total[5] ^ total[6] ^ total[7];
}
