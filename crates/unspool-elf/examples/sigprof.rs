//! A program that profiles itself from a `SIGPROF` handler, and prints folded stacks.
//!
//!     cargo run -p unspool-elf --example sigprof

#[cfg(target_os = "linux")]
mod profiler {
    use std::cell::Cell;
    use std::collections::BTreeMap;
    use std::error::Error;
    use std::ffi::{c_int, c_void};
    use std::ptr::null_mut;
    use std::sync::atomic::{Ordering, compiler_fence};

    use unspool::{AddressSpace, End, Unwinder};
    use unspool_elf::{Binaries, Search, ThreadStack, interrupted_registers};

    /// All that the handler uses. It is made beforehand, as a handler may not allocate.
    struct Sampler {
        space: AddressSpace,
        unwinder: Unwinder,
        stack: ThreadStack,
        addresses: Vec<u64>,
        /// Each sample's part of `addresses`, and why it ends.
        samples: Vec<(std::ops::Range<usize>, End)>,
    }

    thread_local! {
        static SAMPLER: Cell<*mut Sampler> = const { Cell::new(null_mut()) };
    }

    extern "C" fn on_sigprof(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
        // SAFETY: while the pointer is set, only this handler uses the sampler, and it does not
        // nest. The context is the kernel's, and the frames that it interrupted stand still.
        let (sampler, registers) =
            unsafe { (SAMPLER.get().as_mut(), interrupted_registers(context)) };
        let (Some(sampler), Some(registers)) = (sampler, registers) else {
            return;
        };
        let Sampler {
            space,
            unwinder,
            stack,
            addresses,
            samples,
        } = sampler;
        // SAFETY: as above.
        let trace = unwinder.unwind(space, &registers, unsafe { stack.in_place(registers.sp()) });
        let place = addresses.len()..addresses.len() + trace.frames().len();
        if place.end <= addresses.capacity() && samples.len() < samples.capacity() {
            addresses.extend(trace.frames().iter().map(|frame| frame.lookup_address()));
            samples.push((place, trace.end()));
        }
    }

    fn sample_every(microseconds: libc::suseconds_t) {
        let period = libc::timeval {
            tv_sec: 0,
            tv_usec: microseconds,
        };
        // SAFETY: the structs are whole, and the handler has the type that `SA_SIGINFO` asks for.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_sigprof as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
            libc::sigaction(libc::SIGPROF, &action, null_mut());
            libc::setitimer(
                libc::ITIMER_PROF,
                &libc::itimerval {
                    it_interval: period,
                    it_value: period,
                },
                null_mut(),
            );
        }
    }

    /// Samples the calling thread while `work` runs, and counts each stack.
    pub fn profile(work: fn()) -> Result<BTreeMap<String, usize>, Box<dyn Error>> {
        let binaries = Binaries::new(Search::new());
        let space = binaries.address_space_of(std::process::id())?;
        binaries.load_all(&space);
        SAMPLER.set(Box::into_raw(Box::new(Sampler {
            space,
            unwinder: Unwinder::new(),
            stack: ThreadStack::current()?,
            addresses: Vec::with_capacity(1 << 20),
            samples: Vec::with_capacity(1 << 14),
        })));
        sample_every(1000);
        work();
        sample_every(0);
        let sampler = SAMPLER.replace(null_mut());
        compiler_fence(Ordering::SeqCst);
        // SAFETY: this is the box from above, which the handler can no longer reach.
        let sampler = unsafe { Box::from_raw(sampler) };

        // The `unspool-symbols` crate does this faster and better.
        let name = |address: u64| {
            let (binary, offset) = binaries.locate(&sampler.space, address)?;
            let (file, address) = (binary.file()?, binary.file()?.module_address_of(offset)?);
            let mut symbols = binary
                .debug_file()
                .unwrap_or(file)
                .symbols()
                .chain(file.dynamic_symbols());
            let symbol = symbols
                .find(|symbol| address.wrapping_sub(symbol.module_address()) < symbol.size())?;
            Some(format!(
                "{:#}",
                rustc_demangle::demangle(str::from_utf8(symbol.name()).ok()?)
            ))
        };
        let (mut names, mut counts) = (BTreeMap::new(), BTreeMap::new());
        for (place, end) in &sampler.samples {
            let mut stack = format!("[{end}]");
            for &address in sampler.addresses[place.clone()].iter().rev() {
                stack += ";";
                stack += names
                    .entry(address)
                    .or_insert_with(|| name(address))
                    .as_deref()
                    .unwrap_or("[unknown]");
            }
            *counts.entry(stack).or_default() += 1;
        }
        Ok(counts)
    }

    /// Much of its time goes to `malloc`, where a handler that allocates would deadlock.
    #[inline(never)]
    pub fn work() {
        for number in 0..5_000_000 {
            std::hint::black_box(number.to_string());
        }
    }

    #[test]
    fn every_sample_reaches_the_root_through_the_work() {
        let counts = profile(work).unwrap();
        assert!(
            counts.keys().all(|stack| stack.starts_with("[root];")),
            "{counts:#?}"
        );
        let through = ";sigprof::profiler::work;";
        assert!(
            counts.keys().any(|stack| stack.contains(through)),
            "{counts:#?}"
        );
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    #[cfg(target_os = "linux")]
    for (stack, count) in profiler::profile(profiler::work)? {
        println!("{stack} {count}");
    }
    Ok(())
}
