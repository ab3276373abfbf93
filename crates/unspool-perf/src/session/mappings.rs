//! Following what each process maps.

use std::ops::Range;
use std::sync::Arc;

use unspool::Frame;
use unspool_elf::internal::ImageHeaders;
use unspool_elf::{Backing, BuildId, Identity, parse_maps};

use super::Session;
use crate::error::Cause;
use crate::jit;
use crate::state::image::LOW_END;
use crate::wire::Mode;
use crate::wire::sample::abi;
use crate::wire::sideband::{FileId, Mmap, Task};

const VDSO: &[u8] = b"[vdso]";
/// An exec maps the code of the program and of its loader, and then the vdso if there is one.
const MAX_EXEC_MAPPINGS: usize = 3;

impl Session {
    /// Adds a process that is already running, from the text of its `/proc/PID/maps`.
    ///
    /// Enable the events first, so that no mapping falls between the two.
    pub fn add_process(&mut self, pid: i32, maps: &[u8]) {
        let task = Task { pid, tid: pid };
        self.tasks.edit(task, |process| {
            (process.image, process.before_exec, process.generated) = Default::default()
        });
        for entry in parse_maps(maps) {
            let identity = || entry.identity().clone();
            self.follow_headers(task, entry.range(), entry.file_offset(), identity);
            if entry.is_executable() {
                self.map_code(task, entry.range(), entry.file_offset(), identity());
            }
        }
    }

    /// Names a thread that is already running, as its `/proc/PID/task/TID/comm` does.
    ///
    /// A process is freed when the last thread that the session knows of exits, so add them all.
    pub fn add_thread(&mut self, pid: i32, tid: i32, comm: &[u8]) {
        self.tasks
            .rename(Task { pid, tid }, comm.strip_suffix(b"\n").unwrap_or(comm));
    }

    pub(super) fn apply_mmap(&mut self, mmap: &Mmap<'_>) -> Result<(), Cause> {
        match mmap.mode {
            Mode::Kernel => return Arc::make_mut(&mut self.kernel).map(mmap, &self.files),
            Mode::Foreign => return Ok(()),
            Mode::User => {}
        }
        self.follow_headers(mmap.task, mmap.range.clone(), mmap.file_offset, || {
            identity_of(mmap)
        });
        let process = self.tasks.process(mmap.task.pid);
        // Most mappings are of data, and cover no code.
        if !mmap.executable
            && process.is_some_and(|process| !process.image.overlaps(mmap.range.clone()))
        {
            return Ok(());
        }
        let replaces = process.is_some_and(|process| {
            process
                .image
                .binaries(mmap.range.clone())
                .any(|old| old.identity().path() != mmap.path)
        });
        let identity = || Identity::new(mmap.path);
        self.stats.replaced_mappings +=
            u64::from(replaces && mmap.path != VDSO && identity().backing().is_file());
        if !mmap.executable {
            self.tasks
                .edit(mmap.task, |process| process.image.unmap(mmap.range.clone()));
            return Ok(());
        }
        if let FileId::Inode {
            major,
            minor,
            number,
            generation,
        } = mmap.file
        {
            self.files
                .note_file(mmap.path, ((major, minor), number, generation));
        }
        self.map_code(
            mmap.task,
            mmap.range.clone(),
            mmap.file_offset,
            (self.files.recorded.into_iter()).fold(identity_of(mmap), Identity::with_mapped_before),
        );
        Ok(())
    }

    /// Keeps track of the mappings that may be PE headers, by which Wine's anonymous code is known.
    #[inline]
    fn follow_headers(
        &mut self,
        task: Task,
        range: Range<u64>,
        file_offset: u64,
        identity: impl FnOnce() -> Identity,
    ) {
        let covers = || {
            self.tasks
                .process(task.pid)
                .is_some_and(|it| it.image.headers().overlaps(&range))
        };
        if ImageHeaders::may_be_header(&range, file_offset) || covers() {
            let identity = identity().with_process(task.pid.cast_unsigned(), range.clone());
            self.tasks.edit(task, |process| {
                process.image.note_header(range, file_offset, &identity)
            });
        }
    }

    fn map_code(
        &mut self,
        task: Task,
        range: Range<u64>,
        mut file_offset: u64,
        mut identity: Identity,
    ) {
        let pid = task.pid.cast_unsigned();
        if jit::is_dump(identity.path()) {
            return self.follow_dump(task, identity.with_process(pid, range));
        }
        let backing = self.note_backing(task, &range, &identity);
        if !backing.is_file() {
            let kernel_page = (backing == Backing::Kernel).then(|| identity.path());
            let (files, mut read_from_files) = (&mut self.files, Vec::new());
            self.tasks.edit(task, |process| {
                read_from_files = process
                    .image
                    .headers()
                    .code_in(&range, &identity, |it| files.get(it));
                process.image.map_generated(range, pid, kernel_page)
            });
            for (range, file_offset, identity) in read_from_files {
                self.map_code(task, range, file_offset, identity);
            }
            return;
        }
        let is_vdso = identity.path() == VDSO;
        let is_low = range.end <= LOW_END;
        let copy = self
            .files
            .kept
            .as_ref()
            .and_then(|it| it.copy_of(&identity));
        // The table has a name of its own for a 32-bit vdso, though every mapping says `[vdso]`.
        let listed = match self.files.listed(b"[vdso32]") {
            _ if identity.build_id().is_some() || copy.is_some() => None,
            [id] if is_vdso && is_low => Some(id.clone()),
            _ => self
                .files
                .build_id_of(&identity, file_offset.wrapping_add(range.end - range.start)),
        };
        if let Some(id) = listed {
            identity = identity.with_build_id(id);
        }
        identity = copy.into_iter().fold(identity, Identity::with_copy);
        if is_vdso {
            file_offset = 0;
            // With no release at all, the running kernel's vdso would be taken.
            let release = self.kernel.release();
            identity = identity.with_kernel_release(release.unwrap_or("an unknown one"));
        }
        let abi = if is_low { abi::BITS_32 } else { abi::BITS_64 };
        let shown = self
            .machine
            .as_ref()
            .filter(|_| is_vdso || !is_low)
            .and_then(|machine| machine.arch(abi));
        let files = &mut self.files;
        self.tasks.edit(task, |process| {
            if let Some(arch) = shown.or(process.image.arch()) {
                process.image.set_arch(arch, files);
                identity = identity.with_arch(arch);
            }
            let identity = identity.with_mapping(range.clone(), file_offset);
            let binary = files.get(identity.with_process(pid, range.clone()));
            process.image.map_binary(range, file_offset, binary);
            process.has_vdso |= is_vdso;
            if process.image.code_mappings() > MAX_EXEC_MAPPINGS {
                process.before_exec = None;
            }
        });
        if self.files.needs_sweep() {
            self.sweep();
        }
    }

    /// Closes the open binaries, but for those of the latest stack, which may be over the limit by
    /// themselves. No process loses anything: a file is opened again when a stack next reaches it.
    #[cold]
    pub(super) fn close_binaries(&mut self) {
        let image = self
            .tasks
            .image(self.stack.fields.pid, self.stack.is_before_exec);
        let module = |frame: &Frame| {
            Some(
                image?
                    .space()
                    .lookup(frame.lookup_address())?
                    .module()?
                    .id(),
            )
        };
        let in_use = self.stack.frames.iter().filter_map(module).collect();
        let retired = self.files.retire_open(&in_use);
        self.tasks.edit_images(|image| {
            image.remap(0..u64::MAX, |old| {
                retired
                    .contains(&old.id())
                    .then(|| self.files.get(old.identity().clone()))
            })
        });
        self.files.note_closed();
    }

    /// Lets go of the binaries that nothing maps, and if too many are left, of the idlest processes.
    #[cold]
    fn sweep(&mut self) {
        let was_full = self.files.is_full();
        loop {
            self.files.sweep(
                self.tasks
                    .images()
                    .flat_map(|image| image.binaries(0..u64::MAX)),
            );
            if !was_full || self.files.has_room() {
                return;
            }
            self.tasks.forget_some_mappings();
        }
    }
}

fn identity_of(mmap: &Mmap<'_>) -> Identity {
    let identity = Identity::new(mmap.path).with_shared_or_writable(mmap.is_shared_or_writable);
    match mmap.file {
        FileId::Unknown => identity,
        FileId::BuildId(id) => identity.with_build_id(BuildId::new(id)),
        FileId::Inode {
            major,
            minor,
            number,
            generation,
        } => identity.with_inode(major, minor, number, generation),
    }
}
