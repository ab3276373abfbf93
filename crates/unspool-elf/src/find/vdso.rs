//! The vdso is no file, but the same kernel gives our own process the same one.

use super::hunt::Hunt;
use crate::ElfFile;

const PLACE: &str = "this process's vdso";

pub(super) fn own(hunt: &mut Hunt<'_>) -> Option<ElfFile> {
    let identity = hunt.identity;
    let fitting = read().and_then(|(file, release)| {
        identity.check(&file)?;
        match identity.kernel_release() {
            _ if identity.build_id().is_some() => Ok(file),
            Some(recorded) if recorded == release => Ok(file),
            Some(recorded) => Err(format!("this kernel is {release}, not {recorded}")),
            None => Err("neither its build id nor the kernel's release was recorded".to_owned()),
        }
    });
    fitting.map_err(|reason| hunt.refuse(PLACE, reason)).ok()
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
    Ok((file, crate::running::kernel_release()))
}

#[cfg(not(target_os = "linux"))]
fn read() -> Result<(ElfFile, String), String> {
    Err("only Linux has one".to_owned())
}
