// What a server does before it is recorded, and what a runtime leaves behind. The argument names the case.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define FUNCTION __attribute__((noipa))

FUNCTION void spin(long turns) {
    for (volatile long turn = 0; turn < turns; turn++) {
    }
}

FUNCTION void worker(void) {
    for (;;)
        spin(300000);
}

FUNCTION void *stuck(void *unused) {
    pause();
    return unused;
}

FUNCTION void hang(void) {
    pause();
    spin(1);
}

FUNCTION void touch(void) {
    char *pages = mmap(NULL, 4000 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(pages, 4000 * 4096, MADV_NOHUGEPAGE);
    for (int page = 0; page < 4000; page++)
        pages[page * 4096] = 1;
}

static void say_ready(void) {
    close(creat("ready", 0600));
}

// A child that goes with its parent.
static int is_child(void) {
    return fork() == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0;
}

// Runs a generated loop. It is named in a perf map or a jitdump file, beside a piece that never runs.
static void generate(int as_dump) {
    char *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    // dec %rdi; jnz back; ret
    memcpy(code, "\x48\xff\xcf\x75\xfb\xc3", 6);
    char path[64];
    sprintf(path, as_dump ? "/tmp/jit-%d.dump" : "/tmp/perf-%d.map", getpid());
    FILE *file = fopen(path, "w+");
    if (as_dump) {
        uint32_t header[10] = {0x4a695444, 1, sizeof header, 62};
        fwrite(header, sizeof header, 1, file);
        fflush(file);
        mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(file), 0);
    }
    const char names[2][16] = {"hot_loop", "never_runs"};
    for (int index = 0; index < 2; index++) {
        uint64_t start = (uintptr_t)code + 64 * index;
        uint64_t load[7] = {(uint64_t)(56 + 16 + 6) << 32, 1, 0, start, start, 6};
        if (!as_dump) {
            fprintf(file, "%lx 6 %s\n", start, names[index]);
            continue;
        }
        fwrite(load, sizeof load, 1, file);
        fwrite(names[index], strlen(names[index]) + 1, 1, file);
        fwrite(code, 16 + 6 - strlen(names[index]) - 1, 1, file);
    }
    // The names are written only as the process exits.
    while (clock() < CLOCKS_PER_SEC / 8)
        ((void (*)(long))code)(5000000);
}

int main(int count, char **arguments) {
    const char *name = arguments[count - 1];
    if (!strcmp(name, "workers")) {
        // The worker is a grandchild.
        if (is_child() && is_child()) {
            say_ready();
            worker();
        }
        pause();
    }
    if (!strcmp(name, "stuck")) {
        pthread_t id;
        pthread_create(&id, NULL, stuck, NULL);
        say_ready();
        hang();
    }
    if (!strcmp(name, "faults")) touch();
    if (!strcmp(name, "map") || !strcmp(name, "dump")) generate(*name == 'd');
    if (!strcmp(name, "payroll.db")) {
        mmap(NULL, 4096, PROT_READ, MAP_SHARED, open(name, O_RDONLY), 0);
        say_ready();
        worker();
    }
    return 0;
}
