//! A code object's `co_linetable`. Instructions are counted in code units of two bytes.

/// The line of an instruction. `None` if it has none, or the table ends before it.
pub fn line(minor: u32, table: &[u8], first_line: u32, instruction: u32) -> Option<u32> {
    let offset = match minor {
        10 => in_pairs(table, instruction),
        _ => in_locations(table, instruction),
    };
    u32::try_from(i64::from(first_line) + offset?).ok()
}

/// 3.10 (`Objects/lnotab_notes.txt`): pairs of a length in bytes and a change of line, where -128 means no line.
fn in_pairs(table: &[u8], instruction: u32) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    for pair in table.chunks_exact(2) {
        let change = Some(pair[1] as i8).filter(|&change| change != i8::MIN);
        line += i64::from(change.unwrap_or(0));
        end += u64::from(pair[0]);
        if 2 * u64::from(instruction) < end {
            return change.map(|_| line);
        }
    }
    None
}

/// From 3.11 on (`InternalDocs/code_objects.md`). Only an entry's first byte has its top bit set. It has the entry's form
/// in bits 3 to 6, and its length minus one below those.
fn in_locations(table: &[u8], instruction: u32) -> Option<i64> {
    const NO_LOCATION: u8 = 15;
    let (mut end, mut line) = (0, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&entry[1..])?,
            _ => 0,
        };
        end += u64::from(entry[0] & 7) + 1;
        if u64::from(instruction) < end {
            return (form != NO_LOCATION).then_some(line);
        }
    }
    None
}

/// Six bits to a byte, the lowest first, with bit 6 set on all but the last. The lowest bit of all is the sign.
fn signed_varint(bytes: &[u8]) -> Option<i64> {
    let last = bytes.iter().take(6).position(|byte| byte & 0x40 == 0)?;
    let value =
        (bytes[..=last].iter().rev()).fold(0, |value, byte| value << 6 | i64::from(byte & 0x3f));
    Some(if value & 1 == 0 {
        value >> 1
    } else {
        -(value >> 1)
    })
}
