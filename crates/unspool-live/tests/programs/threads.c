// A thread in each of the places that are hard to take a stack from. It prints a line when all are
// there. At the end of its input it prints how many signals it sent itself and did not get, and how many
// of its waits failed.
//
// With "traced" its parent traces it, with "headless" its first thread leaves, and with "exec" it keeps
// starting again. The name of one of the later jobs adds that thread.
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <unistd.h>

#define KEEP __attribute__((noinline))
static sem_t arrived;
static volatile long received, lost;
static volatile int sink;

KEEP void rest(void) {
    sem_post(&arrived);
    while (!sink) pause();
}

KEEP void large_frames(int depth) {
    volatile char pad[1 << 20];
    pad[0] = 1;
    if (depth) large_frames(depth - 1); else rest();
    sink = pad[0];
}
KEEP void deep(void) { large_frames(4), sink++; }

KEEP void on_other_stack(int signal) { rest(), sink = signal; }
KEEP void alternate(void) {
    sigaltstack(&(stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_other_stack, .sa_flags = SA_ONSTACK}, NULL);
    raise(SIGUSR1), sink++;
}

KEEP void generated(void) {
    // It calls its argument, and keeps no frame pointer.
#ifdef __x86_64__
    static const char code[] = "\x55\x31\xed\xff\xd7\x5d\xc3";
#else
    static const char code[] = "\xfe\x0f\x1f\xf8\x00\x00\x3f\xd6\xfe\x07\x41\xf8\xc0\x03\x5f\xd6";
#endif
    char *memory = mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *start = memcpy(memory + 200000, code, sizeof code);
    __builtin___clear_cache(start, start + sizeof code);
    ((void (*)(void (*)(void)))start)(rest), sink++;
}

KEEP void count(int signal) { received += signal == SIGUSR2; }
KEEP void busy(void) {
    signal(SIGUSR2, count);
    sem_post(&arrived);
    while (!sink) {
        long before = received;
        raise(SIGUSR2);
        if (received == before) lost++;
        if (before % 64 == 0) usleep(50);
    }
}

// The parent of a vfork sleeps uninterruptibly.
KEEP void unstoppable(void) {
    if (vfork() == 0) prctl(PR_SET_PDEATHSIG, SIGKILL), rest();
    sink++;
}

// The same in a frame that can be left only by the frame pointer.
KEEP void framed(void) {
    volatile char pad[sink + 1];
    pad[0] = 0, unstoppable(), sink = pad[0];
}

KEEP void wait_for_events(int timeout) {
    int poller = epoll_create1(0);
    sem_post(&arrived);
    while (!sink)
        if (epoll_wait(poller, &(struct epoll_event){0}, 1, timeout) < 0) lost++;
}
KEEP void timed(void) { wait_for_events(1000000), sink++; }
// Its frame can be left only by the frame pointer, which takes a stop to learn.
KEEP void endless(void) {
    volatile char pad[sink + 1];
    pad[0] = 0, wait_for_events(-1), sink = pad[0];
}

KEEP long recurse(long depth) {
    volatile long pad[4] = {depth};
    return (sink ? 0 : recurse(depth + 1)) + pad[0];
}
// It runs into a guard page that the list of mappings does not show, if the kernel has those.
KEEP void overflow(void) {
    enum { GUARD_INSTALL = 102 };
    sigaltstack(&(stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16}, NULL);
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_other_stack, .sa_flags = SA_ONSTACK}, NULL);
    long page = getpagesize();
    char *guard = (char *)(((long)__builtin_frame_address(0) & -page) - page - (page > 16384 ? 0 : 16384));
    if (madvise(guard, page, GUARD_INSTALL)) mprotect(guard, page, PROT_NONE);
    sink = recurse(0);
}

static void *again(void *program) {
    usleep(4000);
    execl(program, program, "exec", "quietly", NULL);
    return NULL;
}

KEEP void finish(void) {
    sem_post(&arrived);
    while (getchar() != EOF) {}
    printf("%ld\n", lost);
    exit(0);
}

static const struct job { const char *name; void (*run)(void); } jobs[] = {
    {"deep", deep}, {"alternate", alternate}, {"generated", generated}, {"busy", busy}, {"finish", finish},
    {"unstoppable", unstoppable}, {"timed", timed}, {"endless", endless}, {"overflow", overflow},
    {"framed", framed},
};

static void *begin(void *job) {
    prctl(PR_SET_NAME, ((struct job *)job)->name);
    ((struct job *)job)->run();
    return NULL;
}

int main(int count, char **arguments) {
    const char *mode = count > 1 ? arguments[1] : "";
    // Under Yama, only an ancestor could otherwise trace it.
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 << 20);
    int threads = !strcmp(mode, "traced") ? ptrace(PTRACE_TRACEME, 0, 0, 0) : 5;
    for (int i = 0; i < (int)(sizeof jobs / sizeof *jobs); i++) {
        if (i >= threads && strcmp(mode, jobs[i].name)) continue;
        pthread_create(&(pthread_t){0}, &attributes, begin, (void *)&jobs[i]);
        sem_wait(&arrived);
    }
    if (count < 3) puts("ready");
    fflush(stdout);
    if (!strcmp(mode, "headless")) pthread_exit(NULL);
    if (!strcmp(mode, "exec")) pthread_create(&(pthread_t){0}, NULL, again, arguments[0]);
    rest();
    return 0;
}
