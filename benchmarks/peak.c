/* Multiply-adds on registers alone. Twelve chains keep two pipes of any latency busy. */
typedef float vector __attribute__((vector_size(4 * LANES)));

/* Or the compiler would keep only the lanes that are returned. */
#ifdef __aarch64__
#define REGISTER(s) "+w"(s)
#else
#define REGISTER(s) "+v"(s)
#endif
#define CHAINS(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11)
#define START(i) vector s##i = x + (float)i;
#define STEP(i) s##i += x * s##i;
#define ADD(i) +s##i[0]

/* It does 24 * LANES operations a turn. */
float spin(long turns, float seed) {
    vector x = (vector){0} + seed;
    CHAINS(START)
    while (turns--) {
        CHAINS(STEP)
        __asm__ volatile("" : REGISTER(s0), REGISTER(s1), REGISTER(s2), REGISTER(s3), REGISTER(s4),
                         REGISTER(s5), REGISTER(s6), REGISTER(s7), REGISTER(s8), REGISTER(s9),
                         REGISTER(s10), REGISTER(s11));
    }
    return 0 CHAINS(ADD);
}
