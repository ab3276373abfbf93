//! The vdso is no file, but the same kernel gives our own process the same one, and perf caches it.

use std::fs;

use object::elf;

use super::Search;
use super::candidates::Candidates;
use crate::ElfFile;

/// The entries of a cache's directory of vdsos that are looked at. Each kernel adds one.
const MAX_CACHED: usize = 1024;
const PLACE: &str = "this process's vdso";

pub(super) fn own(candidates: &mut Candidates<'_>) -> Option<ElfFile> {
    let identity = candidates.identity;
    let fitting = read().and_then(|(file, release)| {
        identity.check(&file)?;
        match identity.kernel_release() {
            _ if identity.build_id().is_some() => Ok(file),
            Some(recorded) if recorded == release => Ok(file),
            Some(recorded) => Err(format!("this kernel is {release}, not {recorded}")),
            // A profiler that runs beside its processes has no reason to name the kernel.
            None => Ok(file),
        }
    });
    fitting
        .map_err(|reason| candidates.refuse(PLACE, reason))
        .ok()
}

/// The cache's vdso for a recording that has no build id for it, as those of perf 7 have not.
///
/// A cache that was named for the recording is taken at its word if it has only one. Otherwise the
/// vdso must state the recorded kernel's version, and be the only one that does.
pub(super) fn cached(search: &Search, candidates: &mut Candidates<'_>) -> Option<ElfFile> {
    let identity = candidates.identity;
    let cache = search
        .cache
        .as_ref()
        .filter(|_| identity.build_id().is_none())?;
    let folders = ["[vdso]", "[vdso32]"].map(|name| fs::read_dir(cache.join(name)));
    let entries = folders.into_iter().flatten().flatten().flatten();
    let mut files: Vec<_> = entries
        .take(MAX_CACHED)
        .filter_map(|entry| {
            let open = |path| ElfFile::read(path).ok();
            open(entry.path().join("vdso")).or_else(|| open(entry.path()))
        })
        .filter(|file| identity.check(file).and(file.check_whole()).is_ok())
        .collect();
    if files.len() > 1 || !search.is_cache_given {
        let recorded = identity.kernel_release().map(version_of_release);
        // The running kernel's vdso has just been refused.
        let running = read().ok().and_then(|(file, _)| file.build_id().cloned());
        let has_version = |file: &ElfFile, parts: usize| {
            let versions = version_of_vdso(file).zip(recorded);
            versions.is_some_and(|(ours, recorded)| ours[..parts] == recorded[..parts])
        };
        files.retain(|file| file.build_id() != running.as_ref() && has_version(file, 2));
        // Debian's and Ubuntu's releases say 0 for the third number.
        if files.len() > 1 {
            files.retain(|file| has_version(file, 3));
        }
    }
    let [file] = files.as_slice() else {
        let place = cache.join("[vdso]");
        candidates.refuse(
            place.display(),
            "no single vdso here is that of the recorded kernel",
        );
        return None;
    };
    file.warn("taken for the recorded vdso, which has no build id to check");
    Some(file.clone())
}

/// The three numbers that a release such as `6.12.9-arch1` begins with.
fn version_of_release(release: &str) -> [u32; 3] {
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit());
    [(); 3].map(|()| {
        numbers
            .next()
            .and_then(|number| number.parse().ok())
            .unwrap_or(0)
    })
}

/// Every vdso has `LINUX_VERSION_CODE` in a note of type 0.
fn version_of_vdso(file: &ElfFile) -> Option<[u32; 3]> {
    let layout = file.layout();
    let segments = layout.segments_of(elf::PT_NOTE);
    let mut notes =
        segments.flat_map(|notes| layout.notes(file.span(notes.offset, notes.file_size), 4));
    let note = notes.find(|note| note.owner == b"Linux" && note.kind.0 == 0)?;
    let code = u32::from_le_bytes(*note.data.first_chunk()?);
    Some([code >> 16, code >> 8 & 0xff, code & 0xff])
}

/// The vdso of this process, and the release of the kernel that it comes from.
#[cfg(target_os = "linux")]
fn read() -> Result<(ElfFile, String), String> {
    let maps = std::fs::read("/proc/self/maps").map_err(|error| error.to_string())?;
    let entry = crate::parse_maps(&maps)
        .find(|entry| entry.identity().is_vdso())
        .ok_or("there is none")?;
    let (start, size) = (
        entry.range().start as usize,
        (entry.range().end - entry.range().start) as usize,
    );
    // SAFETY: the kernel says that it has mapped the vdso here. It is readable, and stays mapped.
    let bytes =
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance::<u8>(start), size) };
    let file = ElfFile::from_bytes(bytes.to_vec()).map_err(|error| error.to_string())?;
    Ok((file, crate::identity::kernel::kernel_release()))
}

#[cfg(not(target_os = "linux"))]
fn read() -> Result<(ElfFile, String), String> {
    Err("only Linux has one".to_owned())
}
