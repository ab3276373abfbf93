//! From a file offset to a module address, for a module and for the files of every format.

/// Says that `size` bytes from `file_offset` are loaded at the module address `address`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Segment {
    pub file_offset: u64,
    pub address: u64,
    pub size: u64,
    pub executable: bool,
}

/// The module address at which a byte of the file is loaded. Where segments share file bytes, a pc
/// belongs to the executable one.
#[inline]
pub fn translate(segments: impl IntoIterator<Item = Segment>, file_offset: u64) -> Option<u64> {
    let mut in_data = None;
    for segment in segments {
        let within = file_offset.checked_sub(segment.file_offset);
        let within = within.filter(|&within| within < segment.size);
        match within.map(|within| segment.address.wrapping_add(within)) {
            Some(address) if segment.executable => return Some(address),
            address => in_data = in_data.or(address),
        }
    }
    in_data
}
