//! A worker thread for what must allocate while a tracee is stopped. The [tracer](super::tracer) may not allocate,
//! so it sends the worker a request through a socket, and waits.

use std::io::{Read, Result, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

/// The longest that the tracer waits. Ctrl-Z stops the worker and not the tracer, and must not hold the tracee.
const PATIENCE: Duration = Duration::from_secs(2);

/// Runs `trace`, whose argument has `work` done with a stack pointer. Gives what `work` gave, if that was in time.
pub(super) fn run<T: Send, U>(
    work: Option<impl FnOnce(u64) -> T + Send>,
    trace: impl FnOnce(&mut (dyn FnMut(u64) + Send)) -> U,
) -> Result<(U, Option<T>)> {
    let Some(work) = work else {
        return Ok((trace(&mut |_| {}), None));
    };
    let (tracer, mut worker) = UnixStream::pair()?;
    tracer.set_read_timeout(Some(PATIENCE))?;
    thread::scope(|scope| {
        let worker = thread::Builder::new().spawn_scoped(scope, move || {
            let mut sp = [0; 8];
            worker.read_exact(&mut sp).ok()?;
            let result = work(u64::from_ne_bytes(sp));
            worker.write_all(&[0]).ok().map(|()| result)
        })?;
        let mut is_in_time = false;
        let traced = trace(&mut |sp| {
            let mut tracer = &tracer;
            is_in_time =
                tracer.write_all(&sp.to_ne_bytes()).is_ok() && tracer.read_exact(&mut [0]).is_ok();
        });
        let _ = tracer.shutdown(Shutdown::Write);
        let result = worker.join().ok().flatten();
        Ok((traced, result.filter(|_| is_in_time)))
    })
}
