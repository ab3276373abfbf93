//! The parts of a perf map or a jitdump file that name some addresses, for a recording to keep.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::ops::Range;

use unspool_elf::internal::PerfMapEntry;

use super::format::{self, HEADER_SIZE, Header, MAX_RECORD, PREFIX_SIZE, Record};
use super::perf_map::MAX_LINE;

fn covers(addresses: &BTreeSet<u64>, range: Range<u64>) -> bool {
    addresses.range(range).next().is_some()
}

fn check_room(excerpt: &[u8], room: usize) -> io::Result<()> {
    match excerpt.len() <= room {
        true => Ok(()),
        false => Err(io::Error::other("the recording has no room for more names")),
    }
}

/// The whole lines that cover any of the addresses, after those of an `earlier` excerpt that the map no
/// longer has: a runtime may write it anew.
pub fn of_perf_map(
    map: impl Read,
    addresses: &BTreeSet<u64>,
    earlier: &[u8],
    room: usize,
) -> io::Result<Vec<u8>> {
    let (mut map, mut line, mut excerpt) = (BufReader::new(map), Vec::new(), Vec::new());
    while (&mut map)
        .take(MAX_LINE as u64)
        .read_until(b'\n', &mut line)?
        != 0
        && line.ends_with(b"\n")
    {
        if PerfMapEntry::parse(&line).is_some_and(|entry| covers(addresses, entry.range())) {
            excerpt.extend_from_slice(&line);
            check_room(&excerpt, room)?;
        }
        line.clear();
    }
    let is_newline = |&byte: &u8| byte == b'\n';
    let now: HashSet<_> = excerpt.split_inclusive(is_newline).collect();
    let gone = earlier
        .split_inclusive(is_newline)
        .filter(|line| !now.contains(line));
    Ok(gone.flatten().chain(&excerpt).copied().collect())
}

/// A jitdump file with the pieces that ever held one of the addresses. They keep their times, names and
/// lines, and lose their code. It ends where the file is cut short or damaged.
pub fn of_jitdump(
    dump: impl Read + Seek,
    addresses: &BTreeSet<u64>,
    room: usize,
) -> io::Result<Vec<u8>> {
    let mut dump = BufReader::new(dump);
    let (excerpt, moves) = filter(&mut dump, addresses, room)?;
    // A piece that was moved to such an address was loaded at another.
    let mut origins = BTreeSet::new();
    for (from, to) in moves.into_iter().rev() {
        if covers(addresses, to.clone()) || covers(&origins, to) {
            origins.insert(from);
        }
    }
    match origins.is_empty() {
        true => Ok(excerpt),
        false => Ok(filter(&mut dump, &(&origins | addresses), room)?.0),
    }
}

type Move = (u64, Range<u64>);

/// The excerpt, and every move in the file.
fn filter(
    dump: &mut (impl Read + Seek),
    addresses: &BTreeSet<u64>,
    room: usize,
) -> io::Result<(Vec<u8>, Vec<Move>)> {
    let (mut excerpt, mut moves) = (Vec::new(), Vec::new());
    dump.rewind()?;
    let mut read = |size: usize, buffer: &mut Vec<u8>| {
        let missing = size.saturating_sub(buffer.len()) as u64;
        dump.by_ref()
            .take(missing)
            .read_to_end(buffer)
            .map(|_| buffer.len() == size)
    };
    read(HEADER_SIZE, &mut excerpt)?;
    let Some(header) = excerpt.first_chunk() else {
        return Ok(Default::default());
    };
    let header = Header::parse(header).map_err(io::Error::other)?;
    if header.size > MAX_RECORD || !read(header.size, &mut excerpt)? {
        return Ok(Default::default());
    }
    let (mut record, mut lines) = (Vec::new(), Vec::new());
    while read(PREFIX_SIZE, &mut record)?
        && let Some((size @ PREFIX_SIZE..=MAX_RECORD, time)) = format::prefix(&record)
        && read(size, &mut record)?
    {
        match Record::parse(&record) {
            Some(Record::Lines { .. }) => lines.clone_from(&record),
            Some(Record::Load { range, name, .. }) => {
                if covers(addresses, range.clone()) {
                    excerpt.append(&mut lines);
                    excerpt.extend(format::load(time, range, name));
                }
                lines.clear();
            }
            Some(Record::Move { from, to }) => {
                let old = from..from.saturating_add(to.end - to.start);
                if covers(addresses, old) || covers(addresses, to.clone()) {
                    excerpt.extend_from_slice(&record);
                }
                moves.extend((moves.len() < room / size_of::<Move>()).then_some((from, to)));
            }
            Some(_) => {}
            None => break,
        }
        check_room(&excerpt, room)?;
        record.clear();
    }
    Ok((excerpt, moves))
}
