//! How the crates agree to represent a frame of [`Method::Interpreted`](unspool::Method::Interpreted): by an address that
//! no code has, with a piece of generated code there for its name, its file and its line.

use unspool::GeneratedCode;

/// The first such address. No process has one this high.
pub const INTERPRETED: u64 = 1 << 56;
/// How many there are.
pub const MAX_INTERPRETED: usize = 1 << 18;

/// What stands for the binary of such a piece: its source file. `None` for any other piece.
pub fn interpreted_dso(code: &GeneratedCode) -> Option<&[u8]> {
    let address = code.range().start;
    (address.wrapping_sub(INTERPRETED) < MAX_INTERPRETED as u64).then(|| {
        code.line(address)
            .map_or(&b"[python]"[..], |(file, _)| file)
    })
}
