//! A program that profiles all its threads from a `SIGPROF` handler, and prints folded stacks.
//!
//!     cargo run -p unspool-live --example sigprof

#[cfg(target_os = "linux")]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod profiler {
    use std::collections::BTreeMap;
    use std::ptr::null_mut;
    use std::sync::OnceLock;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use unspool::End;

    const DEPTH: usize = 64;

    struct Sample {
        addresses: [u64; DEPTH],
        depth: usize,
        end: End,
    }

    /// A handler may not allocate or wait, so each takes the next place, which no other has.
    static SAMPLES: [OnceLock<Sample>; 4096] = [const { OnceLock::new() }; 4096];
    static NEXT: AtomicUsize = AtomicUsize::new(0);

    extern "C" fn on_sigprof(_: i32, _: &libc::siginfo_t, context: &unspool_live::Context) {
        unspool_live::trace_interrupted(context, DEPTH, |trace| {
            let (mut addresses, depth, end) = ([0; DEPTH], trace.frames().len(), trace.end());
            for (address, frame) in addresses.iter_mut().zip(trace.frames()) {
                *address = frame.lookup_address();
            }
            if let Some(place) = SAMPLES.get(NEXT.fetch_add(1, Relaxed)) {
                let _ = place.set(Sample {
                    addresses,
                    depth,
                    end,
                });
            }
        });
    }

    /// The kernel sends the signal to whichever thread is using the processor.
    fn sample_every(microseconds: i64) {
        let period = libc::timeval {
            tv_sec: 0,
            tv_usec: microseconds,
        };
        let timer = libc::itimerval {
            it_interval: period,
            it_value: period,
        };
        // SAFETY: the structs are whole, and the handler has the type that `SA_SIGINFO` asks for.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_sigprof as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
            libc::sigaction(libc::SIGPROF, &action, null_mut());
            libc::setitimer(libc::ITIMER_PROF, &timer, null_mut());
        }
    }

    /// Samples every thread while `work` runs, and counts each stack.
    pub fn profile(work: fn()) -> BTreeMap<String, usize> {
        unspool_live::prepare();
        sample_every(1000);
        work();
        sample_every(0);

        let mut counts = BTreeMap::new();
        for sample in SAMPLES.iter().filter_map(OnceLock::get) {
            let mut stack = format!("[{}]", sample.end);
            for &address in sample.addresses[..sample.depth].iter().rev() {
                let names = unspool_live::names_at(address);
                stack = stack + ";" + names.function().name().unwrap_or("[unknown]");
            }
            *counts.entry(stack).or_default() += 1;
        }
        counts
    }

    /// Much of the time goes to `malloc`, where a handler that allocates would deadlock.
    pub fn work() {
        #[inline(never)]
        fn integers() {
            for number in 0..5_000_000 {
                std::hint::black_box(number.to_string());
            }
        }
        #[inline(never)]
        fn fractions() {
            for number in 0..1_000_000 {
                std::hint::black_box((f64::from(number) / 7.0).to_string());
            }
        }
        for thread in [integers, fractions].map(std::thread::spawn) {
            thread.join().unwrap();
        }
    }

    #[test]
    fn every_sample_reaches_the_root_and_each_thread_has_some() {
        let counts = profile(work);
        assert!(
            counts.keys().all(|stack| stack.starts_with("[root];")),
            "{counts:#?}"
        );
        for through in ["work::integers;", "work::fractions;"] {
            assert!(
                counts.keys().any(|stack| stack.contains(through)),
                "{counts:#?}"
            );
        }
    }
}

fn main() {
    #[cfg(target_os = "linux")]
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    for (stack, count) in profiler::profile(profiler::work) {
        println!("{stack} {count}");
    }
}
