//! What a recording or `/proc` tells of a mapping, before any file is looked for.

pub(crate) mod fit;
pub(crate) mod kernel;
pub(crate) mod maps;
mod perf_map;

use std::ops::Range;
use std::path::PathBuf;
use std::time::SystemTime;

use unspool::Arch;

use self::fit::{Fit, Placement};
pub use self::kernel::{kernel_build_id, kernel_release};
pub use self::maps::{MapsEntry, parse_maps};
pub use self::perf_map::{PerfMapEntry, perf_map_of_process};
use crate::files::open::host_path;
use crate::{BinaryFile, BuildId, ElfFile};

/// What is known of a mapped file: enough to find it, and to refuse another in its place.
#[derive(Clone, Debug)]
#[must_use]
pub struct Identity {
    pub(crate) key: Key,
    pub(crate) process: Option<(u32, Range<u64>)>,
    pub(crate) mapping: Option<Placement>,
    pub(crate) mapped_before: Option<SystemTime>,
    is_shared_or_writable: bool,
}

/// What the code in an executable mapping comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backing {
    /// A binary: a file that has a name or a build id, or the vdso.
    Binary,
    /// A memfd, shared memory or a deleted file, mapped as a loader would. It is a binary if one is
    /// found there, such as a library that has been upgraded since, and else a JIT compiler's output.
    Nameless,
    /// A JIT compiler's output: anonymous memory, or such a file mapped shared or writable, as no
    /// loader maps code. A compiler maps one twice, to write code and to run it.
    Generated,
    /// A page of the kernel's own, such as `[uprobes]` or `[vsyscall]`. No file describes it.
    Kernel,
}

impl Backing {
    /// Whether there may be a binary to look for.
    pub fn is_file(self) -> bool {
        matches!(self, Self::Binary | Self::Nameless)
    }
}

/// The facts that tell one binary from another, whichever process maps it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    path: Vec<u8>,
    build_id: Option<BuildId>,
    pub copy: Option<BuildId>,
    pub inode: Option<Inode>,
    arch: Option<Arch>,
    kernel_release: Option<String>,
    /// Every vdso has the same name, but only a 32-bit process has it below 4 GiB.
    pub is_32_bit_vdso: bool,
    /// [`ElfFile::code_segments`] by the mapped file's own headers, which a core dump holds.
    pub code_segments: Option<Box<[[u64; 3]]>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Inode {
    pub device: (u32, u32),
    pub number: u64,
    /// Zero if unknown.
    pub generation: u64,
}

impl Identity {
    /// The file at `path`, as the kernel names it in a mapping: `[vdso]` and a ` (deleted)` at the
    /// end are understood.
    pub fn new(path: impl Into<Vec<u8>>) -> Self {
        let key = Key {
            path: path.into(),
            build_id: None,
            copy: None,
            inode: None,
            arch: None,
            kernel_release: None,
            is_32_bit_vdso: false,
            code_segments: None,
        };
        Self {
            key,
            process: None,
            mapping: None,
            mapped_before: None,
            is_shared_or_writable: false,
        }
    }

    /// The `perf-PID.map` in which this process may name its generated code.
    pub fn perf_map(pid: u32) -> Self {
        Self::new(format!("/tmp/perf-{pid}.map")).with_process(pid, 0..0)
    }

    /// Accepts only this build. An id of nothing but zeros counts as none.
    pub fn with_build_id(mut self, id: BuildId) -> Self {
        self.key.build_id = id.as_bytes().iter().any(|&byte| byte != 0).then_some(id);
        self
    }

    /// Gives the id under which `unspool record` has put the file into the build-id cache, where that is
    /// not its build id: it has none, or another program has the same.
    pub fn with_copy(mut self, id: BuildId) -> Self {
        self.key.copy = Some(id);
        self
    }

    /// Gives the device, the inode and its generation, by which a replaced file is noticed where
    /// there is no build id. An `inode` or a `generation` of 0 is unknown.
    pub fn with_inode(mut self, major: u32, minor: u32, inode: u64, generation: u64) -> Self {
        let known = Inode {
            device: (major, minor),
            number: inode,
            generation,
        };
        self.key.inode = (inode != 0).then_some(known);
        self
    }

    /// Gives a time by which the file had been mapped, such as the end of the recording. Where there is no build
    /// id, only that shows that the inode has been overwritten since.
    pub fn with_mapped_before(mut self, time: SystemTime) -> Self {
        self.mapped_before = Some(time);
        self
    }

    /// Names a process that maps the file, and where. While it lives, the file is found even if it
    /// is deleted or in a container.
    pub fn with_process(mut self, pid: u32, range: Range<u64>) -> Self {
        self.key.is_32_bit_vdso = self.is_vdso() && range.end <= 1 << 32;
        self.process = Some((pid, range));
        self
    }

    /// Gives a mapping of the file's code: its runtime addresses, and the file offset of the first.
    ///
    /// Among files of the right build id, one that is laid out so is taken. The offset also finds
    /// a library that was mapped from inside an archive, such as an APK.
    pub fn with_mapping(mut self, range: Range<u64>, file_offset: u64) -> Self {
        let size = range.end.saturating_sub(range.start);
        self.mapping = Some(Placement {
            address: range.start,
            offsets: file_offset..file_offset.saturating_add(size),
        });
        self
    }

    /// Says whether the mapping is shared or writable, which tells its [`backing`](Self::backing).
    pub fn with_shared_or_writable(mut self, is_either: bool) -> Self {
        self.is_shared_or_writable = is_either;
        self
    }

    /// Accepts only code of this architecture.
    pub fn with_arch(mut self, arch: Arch) -> Self {
        self.key.arch = Some(arch);
        self
    }

    /// Gives `uname -r` of the recorded machine, which identifies a vdso that has no build id.
    /// With neither, the vdso is that of the running kernel.
    pub fn with_kernel_release(mut self, release: impl Into<String>) -> Self {
        self.key.kernel_release = Some(release.into());
        self
    }

    /// The path, as it was given.
    #[inline]
    pub fn path(&self) -> &[u8] {
        &self.key.path
    }

    /// The build id, if one was recorded.
    pub fn build_id(&self) -> Option<&BuildId> {
        self.key.build_id.as_ref()
    }

    /// What [`with_inode`](Self::with_inode) was given, if the inode is known.
    pub fn inode(&self) -> Option<(u32, u32, u64, u64)> {
        let Inode {
            device,
            number,
            generation,
        } = self.key.inode?;
        Some((device.0, device.1, number, generation))
    }

    /// The architecture, if it is known.
    pub fn arch(&self) -> Option<Arch> {
        self.key.arch
    }

    /// The release of the recorded kernel, if it is known.
    pub fn kernel_release(&self) -> Option<&str> {
        self.key.kernel_release.as_deref()
    }

    /// A process that maps the file.
    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref().map(|(pid, _)| *pid)
    }

    /// What the code in such a mapping comes from.
    pub fn backing(&self) -> Backing {
        /// The kernel's names for anonymous memory, in `show_map_vma` and `perf_event_mmap_event`.
        const ANONYMOUS: &[&str] = &[
            "//",
            "/anon_hugepage",
            "/SYSV",
            "/dev/zero",
            "[heap",
            "[stack",
            "[anon",
        ];
        const SHARED_MEMORY: &[&str] = &["/memfd:", "/dev/shm/", "/run/shm/"];
        let is_among = |names: &[&str]| {
            names
                .iter()
                .any(|it| self.path().starts_with(it.as_bytes()))
        };
        match self.path() {
            _ if self.is_vdso() => Backing::Binary,
            _ if is_among(ANONYMOUS) => Backing::Generated,
            [b'[', ..] => Backing::Kernel,
            [b'/', ..] if self.build_id().is_some() => Backing::Binary,
            [b'/', ..] if !is_among(SHARED_MEMORY) && !self.is_deleted() => Backing::Binary,
            [b'/', ..] if !self.is_shared_or_writable => Backing::Nameless,
            _ => Backing::Generated,
        }
    }

    pub(crate) fn is_vdso(&self) -> bool {
        matches!(self.path(), b"[vdso]" | b"[vdso32]" | b"[vdsox32]")
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.path().ends_with(DELETED)
    }

    /// The path that the file has or had.
    pub(crate) fn file_path(&self) -> PathBuf {
        host_path(self.path().strip_suffix(DELETED).unwrap_or(self.path()))
    }

    /// Takes the build id and the layout from the first page of the mapped file.
    pub(crate) fn with_headers(mut self, headers: &ElfFile) -> Self {
        self.key.code_segments = Some(headers.code_segments().into());
        let id = headers.build_id().cloned();
        id.into_iter().fold(self, Self::with_build_id)
    }

    /// Whether the mapping of `other`, which has the same key, is of the same ELF image.
    pub(crate) fn is_same_image(&self, other: &Self) -> bool {
        match (&self.mapping, &other.mapping) {
            _ if self.is_vdso() => true,
            (Some(ours), Some(theirs)) => ours.is_same_image(theirs),
            (_, theirs) => theirs.is_none(),
        }
    }

    /// Says why `file` is not this binary, if its contents show that.
    pub(crate) fn check_binary(&self, file: &BinaryFile) -> Result<(), String> {
        let has_id = |wanted| file.build_id().is_some_and(|id| id.matches(wanted));
        match file.as_elf() {
            Some(file) => self.check(file),
            None if self.build_id().is_none_or(has_id) => Ok(()),
            None => Err("its GUID or UUID is not the recorded build id".to_owned()),
        }
    }

    /// Says why an ELF file is not this binary, if its build id, its machine or its layout shows that.
    pub fn check(&self, file: &ElfFile) -> Result<(), String> {
        self.check_kind(file)
            .and_then(|()| self.fit(file).map(drop))
    }

    /// How well the layout of `file` agrees with what was mapped, or why it cannot be that.
    pub(crate) fn fit(&self, file: &ElfFile) -> Result<Fit, String> {
        match (&self.key.code_segments, &self.mapping) {
            (Some(mapped), _) if **mapped != file.code_segments() => {
                Err("it does not fit the mapping: its program headers differ".to_owned())
            }
            (None, Some(mapping)) if !self.is_vdso() => mapping.fit(file),
            _ => Ok(Fit::Exact),
        }
    }

    /// Says why `file` is of another build or machine, or is no binary.
    pub(crate) fn check_kind(&self, file: &ElfFile) -> Result<(), String> {
        if let Some(wanted) = self.build_id() {
            file.check_build_id(wanted)?;
        }
        if let Some(arch) = self.arch().filter(|&arch| file.arch() != Some(arch)) {
            return Err(format!(
                "it is for {}, not {}",
                file.machine_name(),
                arch.name()
            ));
        }
        if self.key.is_32_bit_vdso && file.layout().is_64 {
            return Err("it is a 64-bit vdso, and the process is 32-bit".to_owned());
        }
        if file.is_debug_only() {
            return Err("it holds debug information but no code".to_owned());
        }
        Ok(())
    }
}

/// The kernel appends this to the path of a file that has been unlinked (`d_path`).
const DELETED: &[u8] = b" (deleted)";
