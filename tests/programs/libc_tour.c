// build: gcc -O2 -fno-builtin $SRC -o $OUT -lm
// why: a walk through much of the C library: formatting, parsing, sorting, matching, the heap, division, exit handlers
#define _GNU_SOURCE
#include <fnmatch.h>
#include <math.h>
#include <regex.h>
#include <search.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static volatile double real = 2.5;
static volatile long long whole = 1234567890123;

static int compare(const void *a, const void *b) { return strcmp(*(char *const *)a, *(char *const *)b); }
static void farewell(void) { fputs("bye\n", stdout); }
static void inner(int signal) { real += signal; }
static void outer(int signal, siginfo_t *info, void *context) { real += raise(SIGUSR2); }

int main(int argc, char **argv) {
    char text[300], *words[] = {"pear", "fig", "apple", "quince", "date"};
    int number;
    time_t then = 86400 * 400;
    struct tm date;
    regex_t pattern;
    regmatch_t match[2];
    void *tree = 0;

    atexit(farewell);
    snprintf(text, sizeof text, "%d %5s %#lx %g %.3f %lld %c", argc, words[0], 77L, real, real / 3, whole, 'x');
    sscanf(text, "%d %s", &number, text + 200);
    real = strtod("3.14159e2", 0) + strtol("-77", 0, 0);
    real = pow(real, 1.3) + sin(real) + log(real) + fmod(real, 3) + atan2(real, 2) + (double)whole;
    whole = whole / number % 1000003 + argc / number;
    qsort(words, 5, sizeof *words, compare);
    for (int i = 0; i < 5; i++) tsearch(&words[i], &tree, compare);
    char *heap = realloc(strdup(text), 5000);
    for (int i = 0; i < 3; i++) memmove(memcpy(memset(heap, 'a', 700) + 1000 + i, heap, 90 + 300 * i), heap + 900, 400);
    heap[600] = 0;
    number = strlen(heap) + !strchr(heap, 'b') + !strstr(text, "ear") + !memchr(heap, 0, 999) + memcmp(heap, heap + 1, 99);
    free(heap);
    strftime(text, sizeof text, "%F %T %a", gmtime_r(&then, &date));
    if (regcomp(&pattern, "([0-9]+)-0[12]", REG_EXTENDED) || regexec(&pattern, text, 2, match, 0)) return 1;
    regfree(&pattern);
    if (fnmatch("19*-[0-9]?-*", text, 0)) return 2;
    signal(SIGUSR2, inner);
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = outer, .sa_flags = SA_SIGINFO}, 0);
    raise(SIGUSR1);
    usleep(1);
    printf("%s %d\n", text, number);
    return 0;
}
