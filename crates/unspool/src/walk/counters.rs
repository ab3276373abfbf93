//! An unwinder's cache statistics.

/// Counts since an [`Unwinder`](crate::Unwinder) was made. Many first visits late in a run mean that a larger
/// [`cache_size`](crate::Options::cache_size) would pay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Callers that a packed rule led to. The other counts say how many of those rules were not simply cached.
    pub fast_frames: u64,
    /// Sampled addresses that no cache held: they were new, or had been evicted.
    pub leaf_misses: u64,
    /// The same for return addresses.
    pub call_misses: u64,
    /// The misses that neither another unwinder nor a neighbouring address answered, so that a table or the code was read.
    pub lookups: u64,
    /// The lookups that the machine code answered.
    pub code_lookups: u64,
    /// Times that the code after a sampled address was compared with its CFI.
    pub cross_checks: u64,
    /// Steps that tracked every register, as in signal frames and at most ends other than a root.
    pub full_steps: u64,
}
