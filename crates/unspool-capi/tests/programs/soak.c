// soak SECONDS PLUGIN...: backtraces from ordinary code and from a fast timer, while threads, libraries, fibers,
// generated code and children all come and go. The plugins have one layout and different frame sizes.
#include "chain.h"

#include <stdatomic.h>
#include <sys/time.h>
#include <time.h>

enum { LANES = 4 };

static char **plugins;
static int plugin_count;
static time_t until;
static atomic_long samples, short_samples, walks, forks;
static _Atomic uint64_t some_address;
static __thread enter_fn *enter;
static __thread unsigned seed;

// A sample may be short, as in the loader or between two stacks. But the frames that it has must be true.
static void sample(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    uint64_t addresses[DEPTH], sps[DEPTH];
    unspool_trace trace = {.size = sizeof trace, .capacity = DEPTH, .addresses = addresses, .stack_pointers = sps};
    assert(unspool_trace_interrupted(context, &trace) == UNSPOOL_OK);
    for (size_t noted = 0; noted < truth.count; noted++)
        for (size_t i = 1; i < trace.count; i++)
            assert(sps[i] != truth.frames[noted].sp || addresses[i] == truth.frames[noted].address);
    assert(trace.end != UNSPOOL_END_ROOT || is_whole(&trace));
#if defined __aarch64__ && defined __GLIBC__
    // Its CFI does not say where its return address is while it calls `setcontext`, at whose system call signals pile up.
    if (unspool_function_start(addresses[trace.count - 1] - 1) == (uintptr_t)swapcontext) return;
#endif
    samples++;
    short_samples += trace.end != UNSPOOL_END_ROOT;
}

static void leaf(void) {
    check_both();
    walks++;
    some_address = truth.frames[truth.count - 1].address;
    if (rand_r(&seed) % 512) return;
    pid_t child = fork();
    if (!child) check_both(), _exit(0);
    expect_success(child, "a child");
    forks++;
}

static void chains(void) {
    for (int depth = 0; depth < 12; depth++)
        enter(&truth, depth, leaf);
}

static void *work(void *first_seed) {
    seed = (uintptr_t)first_seed;
    void *library = dlopen(plugins[rand_r(&seed) % plugin_count], RTLD_NOW);
    unspool_prepare();
    enter = entry_of(library);
    chains();
    on_fiber(chains);
    dlclose(library);
    for (int i = 0; i < 4; i++) {
        generate(enter = map(PAGE), rand_r(&seed) % 7, 0);
        enter(&truth, 2, leaf);
        munmap(enter, PAGE);
    }
    return NULL;
}

static void *lane(void *index) {
    for (uintptr_t round = 0; round < 8 || time(NULL) < until; round++) {
        pthread_t thread;
        assert(!pthread_create(&thread, NULL, work, (void *)(round * LANES + (uintptr_t)index)) &&
               !pthread_join(thread, NULL));
    }
    return NULL;
}

int main(int count, char **words) {
    plugins = words + 2, plugin_count = count - 2, until = time(NULL) + atoi(words[1]);
    handle(SIGALRM, sample, 0);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
    pthread_t lanes[LANES];
    for (uintptr_t i = 0; i < LANES; i++)
        assert(!pthread_create(&lanes[i], NULL, lane, (void *)i));

    // The signal goes to the others. This thread names addresses whose libraries they are unloading.
    sigset_t alarm;
    sigemptyset(&alarm), sigaddset(&alarm, SIGALRM), pthread_sigmask(SIG_BLOCK, &alarm, NULL);
    unspool_symbolizer *symbolizer;
    const unspool_names *names;
    assert(unspool_symbolizer_new(NULL, &symbolizer) == UNSPOOL_OK);
    while (time(NULL) < until)
        assert(unspool_symbolize_own(symbolizer, some_address, &names) == UNSPOOL_OK), usleep(200);

    for (int i = 0; i < LANES; i++)
        pthread_join(lanes[i], NULL);
    printf("%ld walks, %ld forks, %ld samples of which %ld short\n", walks, forks, samples, short_samples);
    assert(samples > 0 && short_samples <= samples / 20);
    puts("done");
}
