//! The few x86 instructions that are recognised without a decoder. Both modes encode them alike.

/// The code past an `endbr64` or `endbr32`, with which CET has every target of an indirect call begin.
#[inline]
pub(crate) fn skip_endbr(code: &[u8]) -> &[u8] {
    let ([0xf3, 0x0f, 0x1e, _, code @ ..] | code) = code;
    code
}

pub(super) fn follows_call(before: &[u8], _: u64) -> bool {
    before.is_empty()
        || matches!(before, [.., 0xe8, _, _, _, _])
        || indirect_lengths(before).next().is_some()
}

pub(crate) fn call_target(before: &[u8], address: u64) -> Option<u64> {
    let &[.., 0xe8, a, b, c, d] = before else {
        return None;
    };
    Some(address.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()))
}

/// The lengths, without prefixes, of each `ff /2` that these bytes can end in.
pub(crate) fn indirect_lengths(before: &[u8]) -> impl Iterator<Item = usize> {
    [6, 2, 3, 7, 4].into_iter().filter(move |&length| {
        let start = before.len().checked_sub(length);
        matches!(
            start.map(|start| &before[start..]),
            Some([0xff, operand @ ..]) if operand[0] >> 3 & 7 == 2 && operand_length(operand) == Some(length - 1)
        )
    })
}

/// The length of the ModRM byte that `code` starts with, its SIB byte and its displacement.
pub(crate) fn operand_length(code: &[u8]) -> Option<usize> {
    let (mode, base) = (code.first()? >> 6, code.first()? & 7);
    let has_sib = mode != 3 && base == 4;
    let base = if has_sib { code.get(1)? & 7 } else { base };
    let displacement = match (mode, base) {
        (0, 5) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    Some(1 + usize::from(has_sib) + displacement)
}
