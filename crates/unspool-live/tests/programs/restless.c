// One thread loads the libraries `first.so` and `second.so` beside the program in turn, mostly at the same
// address. Another computes and sleeps in turn. It prints a line when both have started.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

#define KEEP __attribute__((noinline))
static volatile int sink;

KEEP void compute(void) {
    for (int i = 0; i < 100000; i++)
        sink = 0;
}
KEEP void doze(void) {
    usleep(300), sink = 0;
}

static void *alternate(void *unused) {
    for (;;)
        compute(), doze();
    return unused;
}

KEEP void run(const char *path) {
    static long truth[256];
    void *library = dlopen(path, RTLD_NOW);
    ((void (*)(long *, int, void (*)(void)))dlsym(library, "plugin_enter"))(truth, 2, doze);
    dlclose(library);
}
KEEP void first(void) {
    run("./first.so"), sink = 1;
}
KEEP void second(void) {
    run("./second.so"), sink = 2;
}

int main(int count, char **arguments) {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    if (chdir(dirname(arguments[0]))) return 1;
    pthread_create(&(pthread_t){0}, NULL, alternate, NULL);
    puts("ready");
    fflush(stdout);
    for (;;)
        first(), second();
}
