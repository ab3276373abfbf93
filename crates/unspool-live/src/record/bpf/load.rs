//! Loading the program, with a ring that suits the machine.

use std::error::Error;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io, iter};

use aya::maps::Map;
use aya::programs::{PerfEvent, ProgramType};
use aya::util::KernelVersion;
use aya::{Btf, EbpfLoader, VerifierLogLevel, include_bytes_aligned};
use memmap2::MmapOptions;

use super::gaps::FIRST_GUESS;
use super::layout::{MAX_STACK, Shared};
use super::{Control, Copier, Copies, RegisterReader};

const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";

impl Copier {
    /// The error says what is lacking.
    pub fn load(cpus: usize, reads_sleepers: bool) -> Result<Self, String> {
        let object: &[u8] = match () {
            _ if cfg!(target_arch = "x86_64") => include_bytes_aligned!("../../../bpf/x86_64.o"),
            _ if cfg!(all(target_arch = "aarch64", target_endian = "little")) => {
                include_bytes_aligned!("../../../bpf/aarch64.o")
            }
            _ => return Err("the BPF program is for x86-64 and aarch64".to_owned()),
        };
        // On these kernels aya would raise RLIMIT_MEMLOCK, which the recorded command inherits.
        if KernelVersion::current().is_ok_and(|it| it < KernelVersion::new(5, 11, 0)) {
            return Err("the BPF program needs Linux 5.19".to_owned());
        }
        let ring_size = ring_size(cpus, memory_limit());
        Self::load_object(object, ring_size, reads_sleepers).map_err(|error| explain(&*error))
    }

    fn load_object(
        object: &[u8],
        ring_size: u32,
        reads_sleepers: bool,
    ) -> Result<Self, Box<dyn Error>> {
        // This fails at once without the privilege, where the loader would first parse megabytes of BTF.
        aya::sys::is_program_supported(ProgramType::PerfEvent)?;
        let mut loaded = EbpfLoader::new()
            .map_max_entries("ring", ring_size)
            .verifier_log_level(VerifierLogLevel::STATS)
            .load(object)?;
        let program = loaded.program_mut("unspool").ok_or("no program")?;
        let program: &mut PerfEvent = program.try_into()?;
        // The verifier gives up when a signal comes.
        while let Err(error) = program.load() {
            if os_error(&error).is_none_or(|it| it.kind() != io::ErrorKind::WouldBlock) {
                return Err(error.into());
            }
        }
        let program = program.fd()?.as_fd().try_clone_to_owned()?;
        let registers = reads_sleepers.then(|| RegisterReader::load(&mut loaded));

        let (Some(Map::RingBuf(ring)), Some(Map::Array(shared))) =
            (loaded.map("ring"), loaded.map("shared"))
        else {
            return Err("no maps".into());
        };
        let mut options = MmapOptions::new();
        let control = Control(
            options
                .len(size_of::<Shared>())
                .map_raw(&shared.fd().as_fd())?,
        );
        control.shared().guess.store(FIRST_GUESS, Relaxed);
        Ok(Self {
            program,
            registers: registers.flatten(),
            copies: Copies::map(ring.fd().as_fd(), ring_size as usize)?,
            control: Arc::new(control),
        })
    }
}

fn os_error<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a io::Error> {
    iter::successors(Some(error), |&error| error.source()).find_map(<dyn Error>::downcast_ref)
}

fn explain(error: &(dyn Error + 'static)) -> String {
    let cause = os_error(error);
    match cause.and_then(io::Error::raw_os_error) {
        Some(libc::EPERM) => "loading BPF needs root, or CAP_BPF and CAP_PERFMON".to_owned(),
        Some(libc::ENOMEM) => "there is not enough memory for the BPF program's ring".to_owned(),
        _ => match Btf::from_sys_fs() {
            Err(error) => match os_error(&error) {
                Some(cause) => format!("{KERNEL_TYPES}: {cause}"),
                None => format!("{KERNEL_TYPES}: {error}"),
            },
            // aya's own text would hold the verifier's log.
            Ok(_) => format!(
                "the kernel refused the BPF program, which needs Linux 5.19: {}",
                cause.map_or(error, |cause| cause)
            ),
        },
    }
}

/// A power of two. The kernel charges all of it to our cgroup at once and cannot reclaim it, and in a container
/// that is the recorded program's cgroup too. So it takes no more than a sixteenth of the limit.
fn ring_size(cpus: usize, memory_limit: Option<u64>) -> u32 {
    let wanted = (cpus as u64 * MAX_STACK / 4).clamp(4 * MAX_STACK, 32 * MAX_STACK);
    let allowed = memory_limit.map_or(u64::MAX, |limit| (limit / 16).max(2 << 20));
    1 << wanted.next_power_of_two().min(allowed).ilog2()
}

fn memory_limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    lowest_limit(&groups, Path::new("/sys/fs/cgroup"))
}

/// The lowest limit on these cgroups or their ancestors. A container has its own at the root of the mount.
fn lowest_limit(groups: &str, mount: &Path) -> Option<u64> {
    let mut files = Vec::new();
    for line in groups.lines() {
        let mut fields = line.splitn(3, ':').skip(1);
        let (folder, names): (_, &[_]) = match fields.next() {
            Some("") => ("", &["memory.max", "memory.high"]),
            Some("memory") => ("memory", &["memory.limit_in_bytes"]),
            _ => continue,
        };
        for group in Path::new(fields.next()?.trim_start_matches('/')).ancestors() {
            files.extend(
                names
                    .iter()
                    .map(|it| mount.join(folder).join(group).join(it)),
            );
        }
    }
    let limit = |file| fs::read_to_string(file).ok()?.trim().parse().ok();
    files.iter().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ring_grows_with_the_cpus_and_shrinks_in_a_small_container() {
        let megabytes = |cpus, limit: Option<u64>| ring_size(cpus, limit.map(|it| it << 20)) >> 20;
        assert_eq!([2, 48, 512].map(|it| megabytes(it, None)), [32, 128, 256]);
        let limits = [16, 300, 100_000];
        assert_eq!(limits.map(|it| megabytes(512, Some(it))), [2, 16, 256]);
    }

    #[test]
    fn the_memory_limit_is_the_lowest_of_any_ancestor_in_either_version_of_cgroups() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/app/memory.max", "max\n"),
            ("pod/memory.max", "3000\n"),
            ("pod/memory.high", "2000\n"),
            ("memory/memory.limit_in_bytes", "1000\n"),
        ] {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let limit = |groups| lowest_limit(groups, mount.path());
        assert_eq!(limit("0::/pod/app\n"), Some(2000));
        assert_eq!(limit("5:cpu:/pod\n4:memory:/docker/abc\n"), Some(1000));
        assert_eq!(limit("0::/other\n"), None);
    }
}
