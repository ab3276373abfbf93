//! The payload of the tracepoint `sched:sched_switch`.

use super::Cursor;

/// What one sample of it tells.
#[derive(Clone, Copy, Debug)]
pub struct SchedSwitch {
    pub previous: i32,
    /// Whether the previous thread blocked, and was not preempted.
    pub sleeps: bool,
    pub next: i32,
}

/// The offset and size of `prev_pid`, `prev_state` and `next_pid`. They differ between kernels.
#[derive(Clone, Copy, Debug)]
pub struct Layout([(usize, usize); 3]);

impl Layout {
    /// Finds the tracepoint's `format` file in a recording's tracing data. It has lines such as
    /// `field:pid_t next_pid; offset:56; size:4; signed:1;`.
    #[cfg(feature = "file")]
    pub fn find(tracing_data: &[u8]) -> Option<Self> {
        let mut lines = tracing_data.split(|&byte| byte == b'\n');
        lines.find(|line| line.ends_with(b"name: sched_switch"))?;
        let lines = lines.map_while(|line| str::from_utf8(line).ok());
        let lines = lines.take_while(|line| !line.starts_with("print fmt"));
        let field = |name: &str| {
            let line = lines.clone().find(|line| line.contains(name))?;
            let number = |key| {
                line.split_once(key)?
                    .1
                    .split(';')
                    .next()?
                    .parse::<u16>()
                    .ok()
            };
            Some((number("offset:")?.into(), number("size:")?.into()))
        };
        Some(Self([
            field(" prev_pid;")?,
            field(" prev_state;")?,
            field(" next_pid;")?,
        ]))
    }

    /// `start` is where the payload lies in the record.
    pub fn read(self, record: Cursor<'_>, start: usize) -> Option<SchedSwitch> {
        let [previous, state, next] = self.0.map(|(offset, size)| match size {
            8 => record.at(start + offset).u64(),
            _ => record.at(start + offset).u32().map(u64::from),
        });
        Some(SchedSwitch {
            previous: previous? as i32,
            // Running is 0, and preemption is a flag above the states (`TASK_REPORT_MAX`).
            sleeps: state? & 0xff != 0,
            next: next? as i32,
        })
    }
}
