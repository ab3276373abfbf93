//! Java stacks and names, from the memory of a HotSpot JVM on x86-64 that was started with no flags.
//!
//! The JVM [describes its own structures](structs), and those give each compiled method's
//! [bounds, name and frame size](code_cache), and the [parts of the interpreter](interpreter). Nothing is
//! written to the process, and no signal is sent. The reads come after the sample, so each needs
//! [proof](epoch) that it found what the sample ran.

mod code_cache;
mod compiled;
mod epoch;
mod interpreter;
mod methods;
mod structs;
mod walk;
mod x86;

use std::collections::HashMap;

use unspool::{AddressSpace, Arch, GeneratedCode};
use unspool_elf::{Binaries, Binary};

use self::code_cache::CodeCache;
use self::epoch::Epoch;
use self::interpreter::Interpreter;
use self::methods::Methods;
use self::structs::{Peer, Structs};
use self::walk::JavaStack;
pub use self::walk::Thread;

/// A process's `libjvm.so`.
pub struct Library {
    /// The runtime addresses of those that are needed.
    symbols: HashMap<Vec<u8>, u64>,
}

impl Library {
    /// `None` if the process has none, or it is not HotSpot's for x86-64.
    pub fn find(space: &AddressSpace, binaries: &Binaries) -> Option<Self> {
        if !cfg!(feature = "code-analysis") {
            return None;
        }
        let is_jvm = |binary: &Binary| is_library(binary.identity().path());
        let (mapping, binary) = space.mappings().find_map(|mapping| {
            Some((
                mapping,
                binaries.by_handle(mapping.module()?).filter(is_jvm)?,
            ))
        })?;
        let file = binary.file().filter(|it| it.arch() == Some(Arch::X86_64))?;
        // The edges of a mapping may lie outside its segment.
        let middle = mapping.range().start.midpoint(mapping.range().end);
        let bias = middle.wrapping_sub(file.module_address_of(mapping.file_offset_of(middle))?);
        let symbols = file
            .dynamic_symbols()
            .chain(file.symbols())
            .filter(|symbol| {
                let name = symbol.name();
                name.starts_with(b"gHotSpotVM")
                    || epoch::SYMBOLS.iter().any(|it| it.as_bytes() == name)
            });
        let symbols: HashMap<_, _> = symbols
            .map(|it| (it.name().to_vec(), it.module_address().wrapping_add(bias)))
            .collect();
        (symbols.contains_key(&b"gHotSpotVMStructs"[..])).then_some(Self { symbols })
    }
}

fn is_library(path: &[u8]) -> bool {
    let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
    path.ends_with(b"/libjvm.so")
}

/// What has been read of one JVM.
pub struct Jvm {
    code: CodeCache,
    methods: Methods,
    interpreter: Interpreter,
    interpreter_name: GeneratedCode,
    /// How far under an interpreted frame's rbp the address of its bytecode lies.
    bytecode_slot: u64,
    call_stub: GeneratedCode,
    call_stub_return: u64,
    /// Of the last walk.
    stack: JavaStack,
}

impl Jvm {
    /// `None` if it is still starting, may not be read, or has structures that we do not know. `tid` is any
    /// thread that lives.
    pub fn read(library: &Library, tid: u32) -> Option<Self> {
        let symbol = |name: &str| library.symbols.get(name.as_bytes()).copied();
        let (peer, structs) = (Peer(tid), &Structs::read(Peer(tid), symbol)?);
        let interpreter = Interpreter::read(peer, structs)?;
        let [code, classes] = Epoch::both(peer, structs, symbol);
        let code = CodeCache::read(peer, structs, code)?;
        let call_stub_return = structs.offset("StubRoutines::_call_stub_return_address")?;
        let call_stub_return = peer.pointer(call_stub_return)?;
        // JDK 9 added the class's mirror to the frame, and split the code cache.
        let is_jdk_8 = structs.offset("CodeCache::_heaps").is_none();
        let mut jvm = Self {
            call_stub: GeneratedCode::new(call_stub_return - 1..call_stub_return)
                .with_name(b"call_stub".to_vec()),
            call_stub_return,
            interpreter_name: GeneratedCode::new(interpreter.range.clone())
                .with_name(b"Interpreter".to_vec()),
            interpreter,
            bytecode_slot: if is_jdk_8 { 56 } else { 64 },
            methods: Methods::new(methods::Layout::of(structs)?, classes),
            code,
            stack: JavaStack::default(),
        };
        jvm.watch(tid);
        Some(jvm)
    }

    /// Reads the counts of what it has freed. A sample's names are proven by such a read before it. Returns
    /// whether the thread can still be read by.
    pub fn watch(&mut self, tid: u32) -> bool {
        let is_alive = Peer(tid).integer(self.call_stub_return, 1).is_some();
        if is_alive {
            self.code.epoch.read(Peer(tid));
            self.methods.epoch.read(Peer(tid));
        }
        is_alive
    }
}
