// Built without CFI.
int bare(int (*call)(void)) {
    volatile char pad[40] = {1};
    return call() + pad[0];
}
