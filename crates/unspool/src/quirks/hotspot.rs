//! HotSpot, whose compiled methods keep no frame pointer by default, while its interpreter does.
//!
//! In a compiled method that the interpreter called, rbp is still the interpreter's. Following it would
//! leave out the interpreted caller. Test: `a_frame_pointer_left_in_place_is_not_followed`.

/// How many bytes lie between sp and the sp that the frame pointer's owner had when it made a call,
/// if that is the interpreter. They belong to frames that the frame pointer would skip.
///
/// During a call, the interpreter keeps its sp two words under the frame pointer
/// (`interpreter_frame_last_sp_offset`): as an address, or in newer versions in words from there.
#[inline(always)]
pub(crate) fn bytes_below_call(
    sp: u64,
    fp: u64,
    word: u64,
    read: impl Fn(u64) -> Option<u64>,
) -> u64 {
    /// The words that every interpreter frame has under its frame pointer.
    const FIXED_WORDS: u64 = 8;
    let size = fp.saturating_sub(sp).saturating_sub(FIXED_WORDS * word);
    if size == 0 {
        return 0;
    }
    let noted = read(fp - 2 * word).unwrap_or(0);
    let is_relative = (-4096..0).contains(&(noted as i64));
    let last_sp = if is_relative {
        fp.wrapping_add(noted.wrapping_mul(word))
    } else {
        noted
    };
    let below = last_sp.wrapping_sub(sp);
    if below <= size { below } else { 0 }
}
