//! The program's executable mappings, picked out of the emulator's.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;
use object::{Architecture, Object, ObjectSegment};

use super::Target;
use super::stub::Stub;
use crate::{Backing, Event};

const PAGE: u64 = 4096;

#[derive(Clone, PartialEq)]
struct Map {
    range: Range<u64>,
    file_offset: u64,
    backing: Backing,
}

#[derive(Default)]
pub struct Maps {
    current: Vec<Map>,
    /// The pages of each file that hold code. QEMU maps nothing executable, so permissions do not tell.
    code: HashMap<PathBuf, Vec<Range<u64>>>,
}

fn code_pages(path: &PathBuf) -> Option<Vec<Range<u64>>> {
    let bytes = fs::read(path).ok()?;
    let file = object::File::parse(&*bytes).ok()?;
    use Architecture::{Aarch64, Arm, Riscv64};
    matches!(file.architecture(), Aarch64 | Arm | Riscv64).then_some(())?;
    let code = file.segments().filter(|s| s.permissions().executable());
    let pages = code.map(|segment| {
        let (offset, size) = segment.file_range();
        offset / PAGE * PAGE..(offset + size).next_multiple_of(PAGE)
    });
    Some(pages.collect())
}

impl Maps {
    /// Reports the mappings of code that are new.
    pub fn refresh(&mut self, target: Target, stub: &Stub, events: &mut Vec<Event>) -> Result<()> {
        for line in stub.host_maps()?.lines() {
            let fields: Vec<&str> = line.split_whitespace().collect();
            let [range, "r--p" | "r-xp", offset, _, _, path] = fields[..] else {
                continue;
            };
            let (start, end) = range.split_once('-').unwrap_or_default();
            let [start, end, offset] = [start, end, offset].map(|n| u64::from_str_radix(n, 16));
            let (start, end, offset) = (start?, end?, offset?);
            let path = PathBuf::from(path);
            let pages = self.code.entry(path.clone());
            let pages = pages.or_insert_with_key(|path| code_pages(path).unwrap_or_default());
            for pages in pages.clone() {
                let first = pages.start.max(offset);
                let last = pages.end.min(offset + (end - start));
                if first < last {
                    let address = start - target.guest_base() + (first - offset);
                    let map = Map {
                        range: address..address + (last - first),
                        file_offset: first,
                        backing: Backing::File(path.clone()),
                    };
                    self.add(map, events);
                }
            }
        }
        Ok(())
    }

    /// Notes that `address` holds code. With no file there, as on QEMU's page of signal trampolines, it is
    /// generated code.
    pub fn touch(&mut self, address: u64, events: &mut Vec<Event>) {
        if self.find(address).is_none() {
            let start = address / PAGE * PAGE;
            let map = Map {
                range: start..start + PAGE,
                file_offset: 0,
                backing: Backing::Generated,
            };
            self.add(map, events);
        }
    }

    /// A name for the instruction at `address` that tells apart files which take turns there.
    pub fn place(&self, address: u64) -> (Option<usize>, u64) {
        (self.find(address), address)
    }

    fn find(&self, address: u64) -> Option<usize> {
        let holds = |map: &Map| map.range.contains(&address);
        self.current.iter().rposition(holds)
    }

    fn add(&mut self, map: Map, events: &mut Vec<Event>) {
        if self.find(map.range.start).map(|at| &self.current[at]) != Some(&map) {
            self.current.push(map.clone());
            events.push(Event::Map {
                process: 1,
                range: map.range,
                file_offset: map.file_offset,
                backing: map.backing,
            });
        }
    }
}
