//! Our addition to a sample that has been unwound: how each user frame was found, and why the stack
//! ends. `docs/file-format.md` describes it.
//!
//! It is the end of the sample's RAW field, which every reader can skip and which, unlike a record or a
//! marker of our own, none complains of. So it is read from the back.

use unspool::{CodeAddress, End, Frame, Method};

use super::{Cursor, Endian};

const MAGIC: &[u8; 4] = b"USPL";
const VERSION: u8 = 1;
/// That of a sample with interpreted frames. Their addresses are here and not in the chain, as perf could not name them.
const WITH_INTERPRETED: u8 = 2;
/// The end's address, the number of runs, the end, the version and the magic.
const FOOTER: usize = 16;
/// In a run's label, beside the method: the address is no return address.
const EXACT: u8 = 0x80;

/// The address that a chain holds for a frame. perf names those as they are, so that of an unwound caller
/// lies inside its call.
#[cfg(feature = "file")]
fn stored_address(frame: &Frame) -> u64 {
    match frame.method() {
        Method::Recorded => frame.address(),
        _ => frame.lookup_address(),
    }
}

/// The user part of the chain.
#[cfg(feature = "file")]
pub fn chain(frames: &[Frame]) -> impl Iterator<Item = u64> {
    let native = frames
        .iter()
        .filter(|it| it.method() != Method::Interpreted);
    native.map(stored_address)
}

/// Appends a whole RAW field: its size, what it held before, and the labels.
#[cfg(feature = "file")]
pub fn write(payload: &[u8], frames: &[Frame], end: End, end_address: u64, out: &mut Vec<u8>) {
    fn number<T: PartialEq>(all: &[T], value: T) -> u8 {
        all.iter().take_while(|&other| *other != value).count() as u8
    }
    let kind = |frame: &Frame| {
        (
            frame.method(),
            matches!(frame.code_address(), CodeAddress::Exact(_)),
        )
    };
    let runs = || {
        frames
            .chunk_by(|a, b| kind(a) == kind(b))
            .flat_map(|run| run.chunks(255))
    };
    let count = runs().count();
    let interpreted = || {
        frames
            .iter()
            .filter(|it| it.method() == Method::Interpreted)
    };
    let addresses = 8 * interpreted().count();
    let version = if addresses == 0 {
        VERSION
    } else {
        WITH_INTERPRETED
    };

    let ours = addresses + 2 * count + FOOTER;
    let size = (4 + payload.len() + ours).next_multiple_of(8) - 4;
    out.extend((size as u32).to_ne_bytes());
    out.extend_from_slice(payload);
    out.resize(out.len() + size - payload.len() - ours, 0);
    out.extend(interpreted().flat_map(|it| stored_address(it).to_ne_bytes()));
    for run in runs() {
        let (method, is_exact) = kind(&run[0]);
        out.extend([
            number(Method::ALL, method) | if is_exact { EXACT } else { 0 },
            run.len() as u8,
        ]);
    }
    out.extend(end_address.to_ne_bytes());
    out.extend((count as u16).to_ne_bytes());
    out.extend([number(End::ALL, end), version]);
    out.extend(MAGIC);
}

/// Labels the user frames of a chain, which start at `first`, and adds the interpreted ones. Gives its end with that one's
/// address. `None`, with the frames untouched, unless `raw` ends with labels that this version knows and that fit them.
#[inline]
pub fn read(
    raw: &[u8],
    endian: Endian,
    frames: &mut Vec<Frame>,
    first: usize,
) -> Option<(End, u64)> {
    let (rest, footer) = raw.split_last_chunk::<FOOTER>()?;
    if !footer.ends_with(MAGIC) || !matches!(footer[11], VERSION | WITH_INTERPRETED) {
        return None;
    }
    let mut cursor = Cursor::new(footer, endian);
    let (end_address, count) = (cursor.u64()?, usize::from(cursor.u16()?));
    let end = *End::ALL.get(usize::from(footer[10]))?;
    let (rest, runs) = rest.split_at(rest.len().checked_sub(2 * count)?);
    let runs = runs.chunks(2).map(|run| {
        let method = *Method::ALL.get(usize::from(run[0] & !EXACT))?;
        Some((method, run[0] & EXACT != 0, usize::from(run[1])))
    });
    let (mut native, mut interpreted) = (0, 0);
    for run in runs.clone() {
        match run? {
            (Method::Interpreted, _, length) => interpreted += length,
            (_, _, length) => native += length,
        }
    }
    if first + native != frames.len() || (interpreted != 0) != (footer[11] == WITH_INTERPRETED) {
        return None;
    }
    let mut addresses = rest[rest.len().checked_sub(8 * interpreted)?..].chunks(8);

    // From the back, so that each native frame is read before its place is taken.
    let (mut from, mut to) = (frames.len(), frames.len() + interpreted);
    frames.resize(to, Frame::new(CodeAddress::Exact(0), Method::Interpreted));
    for (method, is_exact, length) in runs.rev().flatten() {
        for _ in 0..length {
            let stored = if method == Method::Interpreted {
                Cursor::new(addresses.next_back()?, endian).u64()?
            } else {
                from -= 1;
                frames[from].address()
            };
            let address = match (is_exact, method) {
                (true, _) => CodeAddress::Exact(stored),
                (false, Method::Recorded) => CodeAddress::Return(stored),
                (false, _) => CodeAddress::Return(stored.wrapping_add(1)),
            };
            to -= 1;
            frames[to] = Frame::new(address, method);
        }
    }
    Some((end, end_address))
}

#[cfg(all(test, feature = "file"))]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    fn as_recorded(frames: &[Frame]) -> Vec<Frame> {
        let recorded = |address| Frame::new(CodeAddress::Return(address), Method::Recorded);
        chain(frames).map(recorded).collect()
    }

    /// Files hold these positions, so a new name may only be added at the end.
    #[test]
    fn the_numbers_of_methods_and_ends_stay() {
        let methods: Vec<_> = Method::ALL.iter().map(|method| method.name()).collect();
        assert!(
            methods
                .join(" ")
                .starts_with("sampled cfi signal code frame_pointer recorded stitched interpreted")
        );
        let ends: Vec<_> = End::ALL.iter().map(|end| end.name()).collect();
        assert!(ends.join(" ").starts_with(
            "root snapshot_exhausted stack_switch no_unwind_info bad_unwind_info module_missing \
             unmapped register_missing no_progress depth_limit no_user_stack"
        ));
    }

    #[test]
    fn labels_of_another_version_or_another_chain_are_ignored() {
        let frames = [Frame::new(CodeAddress::Exact(7), Method::Sampled); 2];
        let mut raw = Vec::new();
        write(&[], &frames, End::Root, 7, &mut raw);
        assert_eq!(
            read(&raw, Endian::HOST, &mut as_recorded(&frames[..1]), 0),
            None
        );
        // From the back: the magic, the version, the end, the count, and the run's length and method.
        for back in [1, 5, 6, 7, 17, 18] {
            let (mut changed, mut chain) = (raw.clone(), as_recorded(&frames));
            changed[raw.len() - back] = 99;
            assert_eq!(read(&changed, Endian::HOST, &mut chain, 0), None, "{back}");
            assert_eq!(chain, as_recorded(&frames));
        }
    }

    proptest! {
        #[test]
        fn what_is_written_is_read(
            payload in vec(any::<u8>(), 0..20),
            runs in vec((any::<u64>(), any::<bool>(), select(Method::ALL), 1..600usize), 0..5),
            end in select(End::ALL),
            end_address: u64,
        ) {
            let run = |&(address, is_exact, method, length)| {
                let kind = if is_exact { CodeAddress::Exact } else { CodeAddress::Return };
                vec![Frame::new(kind(address), method); length]
            };
            let frames: Vec<_> = runs.iter().flat_map(run).collect();
            let (mut field, mut chain) = (Vec::new(), as_recorded(&frames));
            write(&payload, &frames, end, end_address, &mut field);
            assert!(field.len() % 8 == 0 && field[4..].starts_with(&payload));
            assert_eq!(field[..4], (field.len() as u32 - 4).to_ne_bytes());
            assert_eq!(read(&field[4..], Endian::HOST, &mut chain, 0), Some((end, end_address)));
            assert_eq!(chain, frames);
        }
    }
}
