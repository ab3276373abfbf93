//! Backtraces from `SIGPROF` while threads start and end, and libraries come and go.
//!
//! It runs for two seconds, or for as many as `SOAK_SECONDS` says.

#![cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]

#[path = "it/plugin.rs"]
mod plugin;

use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use plugin::Plugin;
use unspool::{End, Trace};

static WHOLE: AtomicUsize = AtomicUsize::new(0);
static SHORT: AtomicUsize = AtomicUsize::new(0);
static WRONG: AtomicUsize = AtomicUsize::new(0);
static REFUSED: AtomicUsize = AtomicUsize::new(0);
static CALLED: AtomicUsize = AtomicUsize::new(0);
/// The last frame of every thread but the first, in `clone`.
static ROOT: AtomicU64 = AtomicU64::new(0);

fn is_true(trace: Trace<'_>) -> bool {
    // SAFETY: neither call has a precondition.
    let is_first = unsafe { libc::gettid() == libc::getpid() };
    let has_root = match trace.frames() {
        [_, .., last] => is_first || last.address() == ROOT.load(Relaxed),
        // A new thread may still be in `clone`.
        frames => frames[0].address().abs_diff(ROOT.load(Relaxed)) < 128,
    };
    plugin::is_true(trace) && (has_root || trace.end() != End::Root)
}

extern "C" fn on_sigprof(_: i32, _: &libc::siginfo_t, context: &unspool_live::Context) {
    let counter = unspool_live::trace_interrupted(context, 256, |trace| match trace.end() {
        _ if !is_true(trace) => &WRONG,
        End::Root => &WHOLE,
        _ => &SHORT,
    });
    counter.unwrap_or(&REFUSED).fetch_add(1, Relaxed);
}

/// Outside a handler, no stack may be short.
extern "C" fn leaf() {
    let is_whole = unspool_live::trace(256, |trace| trace.end() == End::Root && is_true(trace));
    if is_whole == Some(true) {
        &CALLED
    } else {
        &WRONG
    }
    .fetch_add(1, Relaxed);
}

/// Sends this thread a signal every millisecond, on top of the process's timer, which only ticks.
fn sampled(body: impl FnOnce()) {
    // SAFETY: the structs are whole, and the timer is deleted once.
    unsafe {
        let (mut event, mut timer): (libc::sigevent, _) = (std::mem::zeroed(), null_mut());
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, libc::SIGPROF);
        event.sigev_notify_thread_id = libc::gettid();
        assert_eq!(
            libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer),
            0
        );
        let time = |tv_nsec| libc::timespec { tv_sec: 0, tv_nsec };
        let times = libc::itimerspec {
            it_interval: time(1_000_000),
            it_value: time(50_000),
        };
        libc::timer_settime(timer, 0, &times, null_mut());
        body();
        libc::timer_delete(timer);
    }
}

fn churn(builds: &[PathBuf], lane: usize, until: Instant) {
    for round in (lane..).take_while(|&round| round < 12 || Instant::now() < until) {
        let work = || {
            let plugin = Plugin::open(&builds[round * (2 * lane + 1) / 2 % builds.len()]);
            if round % 4 == 0 {
                unspool_live::prepare();
            }
            for depth in 0..30 {
                extern "C" fn idle() {}
                (0..8).for_each(|_| plugin.run(depth, idle));
                if round % 3 == 0 {
                    plugin.run(depth, leaf);
                }
            }
        };
        thread::scope(|scope| drop(scope.spawn(|| sampled(work))));
    }
}

#[test]
fn no_stack_is_wrong_while_threads_and_libraries_come_and_go() {
    let seconds = std::env::var("SOAK_SECONDS").map_or(2, |seconds| seconds.parse().unwrap());
    let folder = tempfile::tempdir().unwrap();
    let builds = [(8, true), (40, true), (24, false), (72, false)];
    let builds = builds.map(|(pad, has_build_id)| plugin::build(folder.path(), pad, has_build_id));
    let root = || unspool_live::trace(256, |trace| trace.frames().last().unwrap().address());
    ROOT.store(thread::spawn(root).join().unwrap().unwrap(), Relaxed);

    unspool_live::prepare();
    // SAFETY: the structs are whole, and the handler has the type that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_sigprof as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGPROF, &action, null_mut());
        let period = libc::timeval {
            tv_sec: 0,
            tv_usec: 1000,
        };
        libc::setitimer(
            libc::ITIMER_PROF,
            &libc::itimerval {
                it_interval: period,
                it_value: period,
            },
            null_mut(),
        );
        // A deadlock ends the process.
        libc::alarm(seconds + 120);
    }
    let until = Instant::now() + Duration::from_secs(seconds.into());
    thread::scope(|scope| {
        for lane in 0..4 {
            let builds = &builds;
            scope.spawn(move || churn(builds, lane, until));
        }
    });

    let [whole, short, wrong, refused, called] =
        [&WHOLE, &SHORT, &WRONG, &REFUSED, &CALLED].map(|count| count.load(Relaxed));
    println!(
        "samples: {whole} whole, {short} short, {refused} refused; {called} calls; {wrong} wrong"
    );
    assert_eq!(wrong, 0);
    assert!(whole > 0 && called > 0);
}
