//! What a caller can choose about the walk.

/// Settings for an [`Unwinder`](crate::Unwinder).
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(crate) max_depth: usize,
    pub(crate) frame_pointers: bool,
    pub(crate) code_analysis: bool,
    pub(crate) shortcuts: bool,
    pub(crate) cache_size: usize,
    pub(crate) pointer_auth_mask: Option<u64>,
}

/// As many frames as the largest perf snapshot holds, at 16 bytes each.
const DEFAULT_DEPTH: usize = 4096;
/// The buffer for the frames is made in advance, so its size needs a bound.
const MAX_DEPTH: usize = 1 << 20;
const DEFAULT_CACHE: usize = 512 << 10;
const MAX_CACHE: usize = 256 << 20;

impl Options {
    /// The defaults: 4,096 frames, and every method on.
    pub fn new() -> Self {
        Self {
            max_depth: DEFAULT_DEPTH,
            frame_pointers: true,
            code_analysis: true,
            shortcuts: true,
            cache_size: DEFAULT_CACHE,
            pointer_auth_mask: None,
        }
    }

    /// The most frames in a trace, from 1 to 1,048,576. A value outside that range is clamped.
    pub fn max_depth(self, frames: usize) -> Self {
        Self {
            max_depth: frames.clamp(1, MAX_DEPTH),
            ..self
        }
    }

    /// About how many bytes the caches take: 512 KiB by default, and up to 256 MiB. It changes no trace.
    ///
    /// Beside them an unwinder has 24 bytes for each frame of [`max_depth`](Self::max_depth), 30 KiB to decode
    /// tables in, and 400 KiB for [`code_analysis`](Self::code_analysis).
    pub fn cache_size(self, bytes: usize) -> Self {
        Self {
            cache_size: bytes.min(MAX_CACHE),
            ..self
        }
    }

    /// Whether to follow frame pointers through generated code. Without them every frame is exact.
    pub fn frame_pointers(self, on: bool) -> Self {
        Self {
            frame_pointers: on,
            ..self
        }
    }

    /// Whether to read the machine code where CFI is missing or false. It needs the
    /// `code-analysis` feature.
    pub fn code_analysis(self, on: bool) -> Self {
        Self {
            code_analysis: on,
            ..self
        }
    }

    /// The bits of an aarch64 address that hold its signature, for [`Registers`](crate::Registers) that have no
    /// [mask](crate::Registers::set_pointer_auth_mask) of their own. By default the mappings tell.
    pub fn pointer_auth_mask(self, mask: u64) -> Self {
        Self {
            pointer_auth_mask: Some(mask),
            ..self
        }
    }

    /// Whether to use packed and cached rules. Without them the walk tracks every register
    /// through every frame. It is slower and gives the same traces, so it serves as a check.
    pub fn shortcuts(self, on: bool) -> Self {
        Self {
            shortcuts: on,
            ..self
        }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
