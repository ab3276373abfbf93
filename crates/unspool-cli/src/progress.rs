//! The progress bar.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::output;

const DELAY: Duration = Duration::from_secs(1);

/// A bar on standard error, if that is a terminal, once a run has taken a second. Dropping it
/// clears the line.
pub struct Progress {
    start: Option<Instant>,
    bar: Option<ProgressBar>,
}

impl Progress {
    /// `prints` says that standard output is written during the run. On a terminal that output
    /// shows the progress itself, and in a pipe a pager or `grep` may be using the terminal.
    pub fn new(prints: bool) -> Self {
        let is_free = io::stderr().is_terminal()
            && !(prints && (io::stdout().is_terminal() || output::is_pipe()));
        Self {
            start: is_free.then(Instant::now),
            bar: None,
        }
    }

    pub fn update(&mut self, (done, total): (u64, Option<u64>)) {
        if self.start.is_none_or(|start| start.elapsed() < DELAY) {
            return;
        }
        let bar = self.bar.get_or_insert_with(|| {
            let (bar, template) = match total {
                Some(total) => (
                    ProgressBar::new(total),
                    "{wide_bar} {bytes}/{total_bytes} {eta}",
                ),
                None => (ProgressBar::no_length(), "{bytes} read"),
            };
            let style = ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_bar());
            bar.with_style(style)
                .with_position(done)
                .with_finish(ProgressFinish::AndClear)
        });
        bar.set_position(done);
    }
}
