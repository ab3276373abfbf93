// A program with no imports from its system, so that Linux can run it: see `src/formats.rs`.
#define SHAPES_ONLY
#include "../programs/frame_shapes.c"

__attribute__((noreturn)) void linux_exit(void);
void by_hand(void);
long imported(long);
int _fltused;

void *memcpy(void *to, const void *from, __SIZE_TYPE__ size) {
    while (size--) ((volatile char *)to)[size] = ((const char *)from)[size];
    return to;
}

static void leave(void) { linux_exit(); }

// Too large for `alloc_m`, for a near `UWOP_ALLOC_LARGE` and for a compact encoding's own size.
FN long huge(long n) {
    volatile char bytes[40000];
    return touch(bytes + n) + leaf(n);
}

void begin(void) {
    by_hand();
#ifdef __APPLE__
    sink = imported(1);
#endif
    everything(2);
    sink = huge(1);
    leave();
}
