//! Where the records meet the files that describe generated code.

use std::ops::Range;
use std::sync::Arc;

use unspool::GeneratedCode;
use unspool_elf::{Backing, Identity};

use super::Session;
use crate::DetachedSample;
use crate::wire::sideband::Task;

impl Session {
    /// Adds a piece of generated code that no file describes to a detached sample, and to its process for
    /// the samples to come. It replaces the pieces that it overlaps.
    pub fn add_code(&mut self, sample: &mut DetachedSample, code: GeneratedCode) {
        let (pid, tid) = (sample.stack.fields.pid, sample.stack.fields.tid);
        sample.image.add_code(pid.cast_unsigned(), code.clone());
        self.tasks.edit(Task { pid, tid }, |process| {
            process.image.add_code(pid.cast_unsigned(), code);
        });
    }

    /// Names the address of an [interpreted](unspool::Method::Interpreted) frame in a detached sample, and in all the
    /// samples to come. The piece is one of `unspool_python::Table`'s.
    pub fn add_interpreted(&mut self, sample: &mut DetachedSample, code: GeneratedCode) {
        // The table would be copied if the sample still shared it.
        sample.interpreted = Arc::default();
        Arc::make_mut(&mut self.interpreted).add(code);
        sample.interpreted = self.interpreted.clone();
    }

    /// Starts to follow a jitdump file that a task has mapped.
    pub(super) fn follow_dump(&mut self, task: Task, identity: Identity) {
        let (jits, files) = (&mut self.jits, &self.files);
        jits.is_used = true;
        self.tasks.edit(task, |process| {
            jits.add_dump(process.generated.get_or_insert_default(), &identity, files);
        });
    }

    /// What an executable mapping holds. Its process is followed if that may be generated code.
    pub(super) fn note_backing(
        &mut self,
        task: Task,
        range: &Range<u64>,
        identity: &Identity,
    ) -> Backing {
        // The recording's table has the build ids that the mappings lack.
        let backing = match (identity.backing(), self.files.listed(identity.path())) {
            (Backing::Nameless | Backing::Generated, [id, ..]) => {
                identity.clone().with_build_id(id.clone()).backing()
            }
            (backing, _) => backing,
        };
        if matches!(backing, Backing::Nameless | Backing::Generated) {
            self.jits.is_used = true;
            self.tasks.edit(task, |process| {
                let sources = process.generated.get_or_insert_default();
                if backing == Backing::Nameless {
                    sources.suspect(range.clone());
                }
            });
        }
        backing
    }

    /// Brings a task's generated code up to a time of the recording.
    #[inline]
    pub(super) fn follow_generated(&mut self, task: Task, time: Option<u64>) {
        if self.jits.is_used && self.has_generated(task.pid) {
            // The kernel does not let the events of one recording have different clocks.
            let now = time.filter(|_| self.events.list.iter().any(|it| it.attr.is_monotonic()));
            let (jits, files) = (&mut self.jits, &self.files);
            self.tasks.edit(task, |process| {
                if let Some(sources) = &mut process.generated {
                    let image = (task.pid.cast_unsigned(), &mut process.image);
                    jits.advance(sources, image, now, files);
                }
            });
        }
    }

    /// Forks a task. A new process has its parent's code as it is now, and writes files of its own.
    pub(super) fn fork(&mut self, task: Task, parent: Task, inherits: bool, time: Option<u64>) {
        let has_code = inherits && task.pid == task.tid && self.has_generated(parent.pid);
        if has_code {
            self.follow_generated(parent, time);
        }
        self.tasks.fork(task, parent, inherits);
        if has_code {
            self.tasks
                .edit(task, |process| process.generated = Some(Box::default()));
        }
    }

    fn has_generated(&self, pid: i32) -> bool {
        let process = self.tasks.process(pid);
        process.is_some_and(|process| process.generated.is_some())
    }
}
