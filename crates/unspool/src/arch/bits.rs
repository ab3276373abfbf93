//! Reads instructions of fixed size, and their fields.

/// The 16 bits at the start of `code`.
#[inline]
pub(crate) fn half(code: &[u8]) -> Option<u32> {
    Some(u16::from_le_bytes(*code.first_chunk()?).into())
}

/// The 32 bits at the start of `code`.
#[inline]
pub(crate) fn word(code: &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(*code.first_chunk()?))
}

/// The 16 bits that end `skip` bytes before `code` does.
#[inline]
pub(crate) fn half_before(code: &[u8], skip: usize) -> Option<u32> {
    half(&code[code.len().checked_sub(skip + 2)?..])
}

/// The 32 bits that end `skip` bytes before `code` does.
#[inline]
pub(crate) fn word_before(code: &[u8], skip: usize) -> Option<u32> {
    word(&code[code.len().checked_sub(skip + 4)?..])
}

/// `length` bits of `word`, from bit `at` up.
#[inline]
pub(crate) fn field(word: u32, at: u32, length: u32) -> u32 {
    word >> at & !(!0 << length)
}

/// The low `length` bits of `value`, as a signed number.
#[inline]
pub(crate) fn signed(value: u32, length: u32) -> i32 {
    (value << (32 - length)) as i32 >> (32 - length)
}

/// Whether `holds` is true of some place at which `code` has this byte. It compares eight at a time.
#[cfg(feature = "analysis")]
#[inline]
pub(crate) fn any_position_of(byte: u8, code: &[u8], holds: impl Fn(usize) -> bool) -> bool {
    const ONES: u64 = u64::MAX / 255;
    let (words, rest) = code.as_chunks();
    for (index, &word) in words.iter().enumerate() {
        let others = u64::from_le_bytes(word) ^ (ONES * u64::from(byte));
        // The top bit of each byte that is zero in `others`.
        let mut found = !(((others & (0x7f * ONES)) + 0x7f * ONES) | others) & (0x80 * ONES);
        while found != 0 {
            if holds(8 * index + found.trailing_zeros() as usize / 8) {
                return true;
            }
            found &= found - 1;
        }
    }
    (code.len() - rest.len()..code.len()).any(|at| code[at] == byte && holds(at))
}

#[cfg(all(test, feature = "analysis"))]
mod tests {
    #[test]
    fn a_byte_is_found_where_it_is_and_nowhere_else() {
        let code = [0xe9, 0xe8, 0x69, 0xe9, 0xe9, 0, 0xff].repeat(5);
        for (at, &byte) in code.iter().enumerate() {
            let is_found = super::any_position_of(0xe9, &code, |found| found == at);
            assert_eq!(is_found, byte == 0xe9, "{at}");
        }
    }
}
