//! Settings for walks and for finding binaries.

use std::ffi::c_char;

use unspool::Options;
use unspool_elf::Search;

use crate::boundary::{Outcome, path, sized};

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
    /// Copy files into memory. A mapped file that is truncated while in use raises SIGBUS.
    pub copy_files: bool,
    /// perf's build-id cache, in place of `~/.debug`.
    pub buildid_dir: *const c_char,
    /// A copy of the recorded machine's root.
    pub symfs: *const c_char,
    /// A folder of binaries, which are found by build id, else by name.
    pub binaries: *const c_char,
    /// A folder of separate debug files.
    pub debug_dir: *const c_char,
}

/// The settings as Rust takes them.
pub(crate) unsafe fn settings(options: *const unspool_options) -> Outcome<(Options, Search)> {
    let (mut walk, mut search) = (Options::new(), Search::new());
    if options.is_null() {
        return Ok((walk, search));
    }
    // SAFETY: the caller gives options.
    let options = unsafe { sized(options, "options") }?;
    if options.max_depth != 0 {
        walk = walk.max_depth(options.max_depth);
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
