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
