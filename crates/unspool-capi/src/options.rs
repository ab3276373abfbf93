//! Settings for walks and for finding binaries.

use std::ffi::c_char;

use unspool::Options;
use unspool_elf::{Binaries, Search};

use crate::boundary::{Outcome, create, destroy, growing, path, sized};
use crate::unspool_status;

/// Settings. Wherever they are taken, NULL gives the defaults.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct unspool_options {
    /// `sizeof(unspool_options)`.
    pub size: usize,
    /// The most frames that a walk gives.
    pub max_depth: usize,
    /// For a session whose records come from another machine, that machine's `unspool_arch`.
    pub arch: u32,
    /// Never follow a frame pointer, so that every frame is exact.
    pub no_frame_pointers: bool,
    /// Never work out a rule from the machine code.
    pub no_code_analysis: bool,
    /// Copy files into memory. If they are mapped, a handler for SIGBUS guards against their truncation.
    pub copy_files: bool,
    /// perf's build-id cache, in place of `~/.debug`.
    pub buildid_dir: *const c_char,
    /// A copy of the recorded machine's root.
    pub symfs: *const c_char,
    /// A folder of binaries, which are found by build id, else by name.
    pub binaries: *const c_char,
    /// A folder of separate debug files.
    pub debug_dir: *const c_char,
    /// Binaries to share with other sessions and address spaces. They are looked for as their own
    /// options said, whatever the fields above say.
    pub shared: *const unspool_binaries,
    /// For a symbolizer: leave out inlined calls and lines, which are slow to read.
    pub no_source: bool,
    /// For a symbolizer: give C++ and Rust names as they are stored.
    pub no_demangle: bool,
    /// About how many bytes an unwinder's caches take, in place of 512 KiB. It changes no trace.
    pub cache_size: usize,
}

growing!(unspool_options up to debug_dir: *const c_char);

/// A set of binaries, each of which is opened once for all who share the set, on any thread.
#[derive(Debug)]
pub struct unspool_binaries(Binaries);

/// Makes an empty set, for `shared` in other options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_binaries_new(
    options: *const unspool_options,
    out: *mut *mut unspool_binaries,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe { create(out, || binaries(options).map(unspool_binaries)) }
}

/// Frees a set of binaries. Those who share it keep it for as long as they need it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_binaries_free(binaries: *mut unspool_binaries) {
    // SAFETY: the header's rules.
    unsafe { destroy(binaries) }
}

/// The options with every field of this version. The caller's may be NULL, or shorter.
pub(crate) unsafe fn read(options: *const unspool_options) -> Outcome<unspool_options> {
    if options.is_null() {
        return Ok(unspool_options::default());
    }
    // SAFETY: the caller gives options.
    unsafe { sized(options, "options") }
}

/// The shared binaries, or else a new set.
pub(crate) unsafe fn binaries(options: *const unspool_options) -> Outcome<Binaries> {
    // SAFETY: the caller gives options, whose `shared` is a handle or NULL.
    unsafe {
        Ok(match read(options)?.shared.as_ref() {
            Some(shared) => shared.0.clone(),
            None => Binaries::new(settings(options)?.1),
        })
    }
}

/// The settings as Rust takes them.
pub(crate) unsafe fn settings(options: *const unspool_options) -> Outcome<(Options, Search)> {
    let (mut walk, mut search) = (Options::new(), Search::new());
    // SAFETY: the caller gives options.
    let options = unsafe { read(options) }?;
    if options.max_depth != 0 {
        walk = walk.max_depth(options.max_depth);
    }
    if options.cache_size != 0 {
        walk = walk.cache_size(options.cache_size);
    }
    let setters: [(_, fn(_, _) -> _); 4] = [
        (options.buildid_dir, Search::buildid_dir),
        (options.symfs, Search::symfs),
        (options.binaries, Search::binaries),
        (options.debug_dir, Search::debug_dir),
    ];
    for (folder, set) in setters {
        // SAFETY: each folder is a string or NULL.
        if let Some(folder) = unsafe { path(folder) } {
            search = set(search, folder);
        }
    }
    let walk = walk
        .frame_pointers(!options.no_frame_pointers)
        .code_analysis(!options.no_code_analysis);
    Ok((walk, search.copy_files(options.copy_files)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_reach_the_walk_and_zero_is_the_default() {
        let mut options = unspool_options {
            size: size_of::<unspool_options>(),
            ..unspool_options::default()
        };
        // SAFETY: the options are whole, and their pointers are NULL.
        let walk = |options: &unspool_options| unsafe { settings(options) }.ok().unwrap().0;
        assert_eq!(walk(&options), Options::new());
        (options.max_depth, options.cache_size) = (7, 4096);
        assert_eq!(walk(&options), Options::new().max_depth(7).cache_size(4096));
    }
}
