//! HotSpot's code cache: from an address to the blob that holds it, with its name and its frame's size.
//!
//! The cache is up to three heaps of blocks. Each heap has a map with a byte for each segment, which says
//! how many segments to go back towards the start of its block (`CodeHeap::find_start`).

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use unspool::{Arch, Bytes, GeneratedCode, Module};

use super::compiled::{self, Exit, Shape};
use super::epoch::Epoch;
use super::methods;
use super::structs::{Field, Peer, Structs};
use crate::remote::{self, clock};

const FREE_SEGMENT: u64 = 0xff;
/// A block that was merged from many has as many hops to its start.
const MAX_HOPS: usize = 1 << 14;
const MAX_HEAPS: u64 = 8;
/// The largest blob of stubs has 700 KiB.
const MAX_STUBS_SIZE: u64 = 4 << 20;
/// Past so many blobs and addresses in them, all are forgotten and read again as needed.
const MAX_KNOWN: usize = 1 << 20;
/// What a blob counts for among those.
const BLOB_WEIGHT: usize = 16;

struct Heap {
    range: Range<u64>,
    map: u64,
    log2_segment_size: u32,
}

/// Where the fields of a block lie. Those of the blob count from the end of the block's header.
struct Layout {
    block_size: u64,
    is_used: Field,
    /// Of an `nmethod`, the largest header that is read.
    header_size: u64,
    name: Field,
    size: Field,
    /// An offset, or from JDK 9 to 22 an address.
    code_begin: Field,
    code_end: Field,
    frame_size: Field,
    frame_complete: Field,
    method: Field,
    compile_id: Field,
    stubs: Field,
    osr_entry: Field,
}

impl Layout {
    fn of(structs: &Structs) -> Option<Self> {
        Some(Self {
            block_size: structs.size("HeapBlock")?,
            is_used: structs.field("HeapBlock::Header::_used")?,
            header_size: structs.size("nmethod")?,
            name: structs.field("CodeBlob::_name")?,
            size: structs.field("CodeBlob::_size")?,
            code_begin: structs.either(["CodeBlob::_code_begin", "CodeBlob::_code_offset"])?,
            code_end: structs.field("CodeBlob::_data_offset")?,
            frame_size: structs.field("CodeBlob::_frame_size")?,
            frame_complete: structs.field("CodeBlob::_frame_complete_offset")?,
            method: structs.either(["nmethod::_method", "CompiledMethod::_method"])?,
            compile_id: structs.field("nmethod::_compile_id")?,
            stubs: structs.field("nmethod::_stub_offset")?,
            osr_entry: structs.field("nmethod::_osr_entry_point")?,
        })
    }

    /// The header of a blob whose block is in use. That of a small one comes with what follows it.
    fn header(&self, peer: Peer, blob: u64) -> Option<Vec<u8>> {
        let range = blob.checked_sub(self.block_size)?..blob.checked_add(self.header_size)?;
        let mut block = remote::read(peer.0, range).ok()?;
        let is_used = self.is_used.of(&block)? != 0 && block.len() as u64 > self.block_size;
        is_used.then(|| block.split_off(self.block_size as usize))
    }

    /// No two compilations have the same id.
    fn identity(&self, header: &[u8]) -> Option<[u64; 3]> {
        let [name, size, id] = [self.name, self.size, self.compile_id].map(|it| it.of(header));
        Some([name?, size?, id?])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A compiled Java method, or the wrapper of a native one.
    Method,
    /// It jumps on, and does not touch the stack.
    Dispatch,
    /// It moves arguments between the interpreter's places and compiled code's.
    Adapter,
    /// It takes a compiled frame apart, and puts interpreted ones in its place.
    Deoptimizer,
    /// It moves a virtual thread's frames from the heap to the stack.
    Continuation,
    /// It moves or replaces its return address, which misleads an analysis of its code.
    Juggler,
    Stub,
}

pub struct Blob {
    pub kind: Kind,
    pub shape: Shape,
    /// Its code, with its name.
    pub piece: GeneratedCode,
    address: u64,
    identity: Option<[u64; 3]>,
    /// A sample of these times that has an address in it was running it. Stubs are never freed.
    proven: Range<u64>,
    /// By the address, and whether that is a return address.
    exits: HashMap<(u64, bool), Option<Exit>>,
    /// For a stub, its bytes and the piece that has them as its module.
    code: Option<(Bytes, GeneratedCode)>,
}

pub struct CodeCache {
    layout: Layout,
    names: methods::Layout,
    heaps: Vec<Heap>,
    pub epoch: Epoch,
    /// By the start of their code. They do not overlap.
    blobs: BTreeMap<u64, Blob>,
    known: usize,
}

impl CodeCache {
    pub fn read(peer: Peer, structs: &Structs, epoch: Epoch) -> Option<Self> {
        let heaps = match structs.offset("CodeCache::_heaps") {
            None => vec![peer.pointer(structs.offset("CodeCache::_heap")?)?],
            Some(address) => {
                let array = peer.pointer(address)?;
                let length = ["GrowableArrayBase::_len", "GenericGrowableArray::_len"];
                let length = peer.get(array, structs.either(length)?)?.min(MAX_HEAPS);
                let data = peer.get(array, structs.field("GrowableArray<int>::_data")?)?;
                let heaps = (0..length).map(|index| peer.pointer(data.wrapping_add(8 * index)));
                heaps.collect::<Option<_>>()?
            }
        };
        let heap = |heap: u64| {
            let bound = |space, bound| {
                let space = heap.wrapping_add(structs.offset(space)?);
                peer.get(space, structs.field(bound)?)
            };
            let shift = peer.get(heap, structs.field("CodeHeap::_log2_segment_size")?)?;
            Some(Heap {
                range: bound("CodeHeap::_memory", "VirtualSpace::_low_boundary")?
                    ..bound("CodeHeap::_memory", "VirtualSpace::_high_boundary")?,
                map: bound("CodeHeap::_segmap", "VirtualSpace::_low_boundary")?,
                log2_segment_size: (shift < 32).then_some(shift as u32)?,
            })
        };
        Some(Self {
            layout: Layout::of(structs)?,
            names: methods::Layout::of(structs)?,
            heaps: heaps.into_iter().map(heap).collect::<Option<_>>()?,
            epoch,
            blobs: BTreeMap::new(),
            known: 0,
        })
    }

    pub fn contains(&self, address: u64) -> bool {
        self.heaps.iter().any(|heap| heap.range.contains(&address))
    }

    /// The blob that a thread was running at an address, at some time in `moment`. `None` if that cannot
    /// be proven.
    pub fn running(&mut self, peer: Peer, address: u64, moment: &Range<u64>) -> Option<&Blob> {
        let start = match self.known_at(address) {
            Some(blob) if blob.proven.end > moment.end => blob.shape.code.start,
            _ => self.refresh(peer, address)?,
        };
        (self.blobs.get(&start)).filter(|blob| blob.proven.start <= moment.start)
    }

    /// The blob at an address now, with no proof that it was there before.
    fn current(&self, peer: Peer, address: u64) -> Option<Blob> {
        let heap = self.heaps.iter().find(|it| it.range.contains(&address))?;
        let mut segment = (address - heap.range.start) >> heap.log2_segment_size;
        for _ in 0..MAX_HOPS {
            match peer.integer(heap.map.wrapping_add(segment), 1)? {
                0 => {
                    let block = heap.range.start + (segment << heap.log2_segment_size);
                    let blob = self.blob(peer, block.checked_add(self.layout.block_size)?);
                    return blob.filter(|blob| blob.shape.code.contains(&address));
                }
                FREE_SEGMENT => break,
                back => segment = segment.checked_sub(back)?,
            }
        }
        None
    }

    /// How to leave the method or adapter that [`running`](Self::running) has given, from an instruction at which sp may
    /// not be at the bottom of its frame.
    pub fn exit(&mut self, peer: Peer, pc: u64, is_return: bool) -> Option<Exit> {
        let blob = self.known_at(pc - u64::from(is_return))?;
        if let Some(&exit) = blob.exits.get(&(pc, is_return)) {
            return exit;
        }
        let read = |range| remote::read(peer.0, range).unwrap_or_default();
        let exit = match blob.kind {
            Kind::Adapter => compiled::adapter_exit(&blob.shape, pc, read),
            _ => compiled::exit(&blob.shape, pc, is_return, read),
        };
        // The code must still have been the blob's.
        let start = self
            .is_in_place(peer, blob)
            .then_some(blob.shape.code.start)?;
        self.blobs
            .get_mut(&start)?
            .exits
            .insert((pc, is_return), exit);
        self.known += 1;
        exit
    }

    /// The stub that [`running`](Self::running) has given, with its code for the analysis.
    pub fn stub(&mut self, peer: Peer, address: u64) -> Option<GeneratedCode> {
        let start = self.known_at(address)?.shape.code.start;
        let blob = self.blobs.get_mut(&start)?;
        let range = blob.shape.code.clone();
        // Some blobs are filled as their stubs are needed, so each new address is compared.
        if blob.exits.insert((address, false), None).is_none() {
            self.known += 1;
            let now = peer.bytes(address..range.end.min(address.saturating_add(32)))?;
            let offset = (address - start) as usize;
            blob.code
                .take_if(|(bytes, _)| !bytes[offset..].starts_with(&now));
        }
        if blob.code.is_none() && range.end - start <= MAX_STUBS_SIZE {
            let bytes = Bytes::from(peer.bytes(range.clone())?);
            let module = Module::generated(Arch::X86_64, start, bytes.clone()).build();
            blob.code = Some((bytes, GeneratedCode::new(range).with_module(module.into())));
        }
        Some(blob.code.as_ref()?.1.clone())
    }

    fn known_at(&self, address: u64) -> Option<&Blob> {
        let (_, blob) = self.blobs.range(..=address).next_back()?;
        blob.shape.code.contains(&address).then_some(blob)
    }

    fn is_in_place(&self, peer: Peer, blob: &Blob) -> bool {
        let header = self.layout.header(peer, blob.address);
        header.is_some_and(|header| self.layout.identity(&header) == blob.identity)
    }

    /// Brings what is known of an address up to now, and gives the start of its blob's code.
    fn refresh(&mut self, peer: Peer, address: u64) -> Option<u64> {
        let before = clock::now();
        if let Some(blob) = self
            .known_at(address)
            .filter(|blob| self.is_in_place(peer, blob))
        {
            let start = blob.shape.code.start;
            self.blobs.get_mut(&start)?.proven.end = before;
            return Some(start);
        }
        let mut blob = self.current(peer, address)?;
        let end = if blob.kind == Kind::Method {
            before
        } else {
            u64::MAX
        };
        blob.proven = self.epoch.read(peer)..end;

        if self.known > MAX_KNOWN {
            (self.blobs, self.known) = (BTreeMap::new(), 0);
        }
        let code = blob.shape.code.clone();
        while let Some((&start, old)) = self.blobs.range(..code.end).next_back()
            && old.shape.code.end > code.start
        {
            self.blobs.remove(&start);
        }
        self.blobs.insert(code.start, blob);
        self.known += BLOB_WEIGHT;
        Some(code.start)
    }

    fn blob(&self, peer: Peer, address: u64) -> Option<Blob> {
        let (layout, header) = (&self.layout, &self.layout.header(peer, address)?);
        let at = |field: Field| match field.size {
            8 => field.of(header),
            _ => address.checked_add(field.of(header)?),
        };
        let code = at(layout.code_begin)?..at(layout.code_end)?;
        let mut name = peer.string(layout.name.of(header)?)?;
        let has = |part: &[u8]| {
            name.windows(part.len())
                .any(|it| it.eq_ignore_ascii_case(part))
        };
        let kind = match &name[..] {
            b"nmethod" | b"native nmethod" => Kind::Method,
            b"vtable chunks" | b"InlineCacheBuffer" => Kind::Dispatch,
            b"I2C/C2I adapters" => Kind::Adapter,
            b"DeoptimizationBlob" | b"UncommonTrapBlob" => Kind::Deoptimizer,
            _ if has(b"continuation") => Kind::Continuation,
            _ if [&b"exception"[..], b"rethrow", b"adapters", b"safepoint"]
                .into_iter()
                .any(has) =>
            {
                Kind::Juggler
            }
            _ => Kind::Stub,
        };
        let complete = u64::try_from(layout.frame_complete.signed(header)?).ok();
        let mut shape = Shape {
            frame_size: 8 * u64::from(
                u32::try_from(layout.frame_size.signed(header)?).unwrap_or(0),
            ),
            frame_complete: complete.and_then(|offset| code.start.checked_add(offset)),
            keeps_frame_pointer: name == b"native nmethod",
            osr_entry: 0,
            stubs: code.end,
            code: code.clone(),
        };
        if kind == Kind::Method {
            (shape.osr_entry, shape.stubs) = (layout.osr_entry.of(header)?, at(layout.stubs)?);
            name = self.names.read(peer, layout.method.of(header)?)?.0;
        }
        Some(Blob {
            kind,
            shape,
            piece: GeneratedCode::new(code).with_name(name),
            address,
            identity: layout.identity(header),
            proven: 0..0,
            exits: HashMap::new(),
            code: None,
        })
    }
}
