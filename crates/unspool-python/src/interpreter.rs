//! Finding CPython among a process's binaries, and its thread states in the process's memory.

use std::fmt;
use std::ops::Range;

use foldhash::HashMap;
use unspool::{AddressSpace, Frame, Mapping, Memory};
use unspool_elf::{Binaries, Binary, ElfFile, ElfSymbol};

use crate::circle::Circle;
use crate::layout::Layout;
use crate::{field, read_word};

const MAX_THREAD_STATES: usize = 1 << 16;
/// The binaries whose symbols a finder remembers.
const MAX_REMEMBERED: usize = 4096;
/// In a thread state.
const NEXT: u32 = 8;

/// Whether a path is named like CPython's program or library, such as `python3.12` or `libpython3.13t.so.1.0`.
pub fn is_interpreter_path(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    let rest = name
        .strip_prefix(b"lib")
        .unwrap_or(name)
        .strip_prefix(b"python");
    matches!(rest, Some([] | [b'0'..=b'9' | b' ', ..]))
}

/// An interpreter whose frames cannot be read. Its text says which, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsupported(String);

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unsupported {}

/// What a binary defines, by module address.
#[derive(Clone, Default)]
struct Symbols {
    evaluator: Option<Range<u64>>,
    runtime: Option<u64>,
    code_type: Option<u64>,
    /// It is there from 3.11 on.
    version: Option<u64>,
    /// `Py_NewRef` came with 3.10.
    has_new_ref: bool,
    /// Python 2 has this too.
    has_eval_frame: bool,
}

impl Symbols {
    fn of(binary: &Binary) -> Option<Self> {
        let file = binary.file()?;
        let exported = Self::among(file.dynamic_symbols());
        // An interpreter that loads no extensions need export nothing.
        match exported.evaluator.is_none() && is_interpreter_path(binary.identity().path()) {
            true => Some(Self::among(file.dynamic_symbols().chain(file.symbols()))),
            false => Some(exported),
        }
    }

    fn among<'a>(symbols: impl Iterator<Item = ElfSymbol<'a>>) -> Self {
        let mut found = Self::default();
        for symbol in symbols {
            let address = symbol.module_address();
            match symbol.name() {
                b"_PyEval_EvalFrameDefault" if symbol.size() != 0 => {
                    found.evaluator = Some(address..address.saturating_add(symbol.size()))
                }
                b"_PyRuntime" => found.runtime = Some(address),
                b"PyCode_Type" => found.code_type = Some(address),
                b"Py_Version" => found.version = Some(address),
                b"Py_NewRef" => found.has_new_ref = true,
                b"PyEval_EvalFrameEx" if symbol.size() != 0 => found.has_eval_frame = true,
                _ => {}
            }
        }
        found
    }

    fn is_interpreter(&self) -> bool {
        self.has_eval_frame || self.evaluator.is_some()
    }

    /// The error says what kind of Python it is.
    fn layout(&self, file: &ElfFile) -> Result<Layout, String> {
        if file.arch().is_none_or(|arch| arch.word_size() != 8) || file.is_big_endian() {
            return Err("not a 64-bit, little-endian Python".to_owned());
        }
        let (major, minor) = match self
            .version
            .map(|at| field::<4>(file.bytes_at(at), 0) as u32)
        {
            Some(version) => (version >> 24, version >> 16 & 0xff),
            None if self.has_new_ref => (3, 10),
            None => return Err("a Python older than 3.10".to_owned()),
        };
        let described =
            || Layout::described(file.bytes_at(self.runtime?)).filter(|it| it.minor == minor);
        let layout = Layout::fixed(minor)
            .or_else(described)
            .filter(|_| major == 3);
        layout.ok_or_else(|| {
            format!("Python {major}.{minor}, whose table of offsets has an unknown form")
        })
    }
}

/// The mappings of binaries, by rising address. The program lies below its libraries, so it comes first.
fn binaries_in<'a>(
    space: &'a AddressSpace,
    binaries: &'a Binaries,
) -> impl Iterator<Item = (&'a Mapping, Binary)> {
    space
        .mappings()
        .filter_map(|it| Some((it, binaries.by_handle(it.module()?)?)))
}

/// A binary in a process.
struct Loaded {
    binary: Binary,
    symbols: Symbols,
    /// A module address plus this is a runtime address.
    bias: u64,
}

/// Finds the interpreter of a process. It remembers the symbols of each binary, so keep one for many processes.
#[derive(Default)]
pub struct Finder {
    /// By [`Binary::id`].
    symbols: HashMap<u64, Option<Symbols>>,
}

impl Finder {
    /// A finder that has seen no binary.
    pub fn new() -> Self {
        Self::default()
    }

    /// Looks in the process's program, and in each library that is named like `libpython3.12.so`.
    /// It reads only their files.
    ///
    /// # Errors
    ///
    /// If the process has an interpreter that is too old, too new or not for a 64-bit machine.
    pub fn find(
        &mut self,
        space: &AddressSpace,
        binaries: &Binaries,
    ) -> Result<Option<Interpreter>, Unsupported> {
        let named = binaries_in(space, binaries)
            .filter(|(_, it)| is_interpreter_path(it.identity().path()));
        let mut candidates = binaries_in(space, binaries).take(1).chain(named);
        let python = candidates.find_map(|(mapping, binary)| {
            self.load(mapping, binary)
                .filter(|it| it.symbols.is_interpreter())
        });
        self.describe(python, space, binaries)
    }

    /// The interpreter that the innermost of these native frames are in, whatever its file is called. Where a process
    /// has loaded several, that is the one whose frames the thread has. It is cheap enough to call for each sample.
    ///
    /// # Errors
    ///
    /// As for [`find`](Self::find).
    pub fn find_running(
        &mut self,
        frames: &[Frame],
        space: &AddressSpace,
        binaries: &Binaries,
    ) -> Result<Option<Interpreter>, Unsupported> {
        let python = frames.iter().find_map(|frame| {
            let mapping = space.lookup(frame.lookup_address())?;
            let handle = mapping.module()?;
            if self
                .symbols
                .get(&handle.id())
                .is_some_and(|known| !known.as_ref().is_some_and(Symbols::is_interpreter))
            {
                return None;
            }
            let binary = binaries.by_handle(handle).filter(Binary::is_open)?;
            self.load(mapping, binary)
                .filter(|it| it.symbols.is_interpreter())
        });
        self.describe(python, space, binaries)
    }

    fn describe(
        &mut self,
        python: Option<Loaded>,
        space: &AddressSpace,
        binaries: &Binaries,
    ) -> Result<Option<Interpreter>, Unsupported> {
        let Some((python, file)) = python.as_ref().and_then(|it| Some((it, it.binary.file()?)))
        else {
            return Ok(None);
        };
        let program = binaries_in(space, binaries).next();
        let program = program.and_then(|(mapping, binary)| self.load(mapping, binary));
        let unsupported = |what: String| {
            let path = String::from_utf8_lossy(python.binary.identity().path());
            Unsupported(format!(
                "Python's functions are not shown: {path} is {what}"
            ))
        };
        let layout = python.symbols.layout(file).map_err(unsupported)?;
        // A program that uses a library's variable may have its own copy, which is then the one in use.
        let variable = |get: fn(&Symbols) -> Option<u64>| {
            let mut definitions = program.iter().chain([python]);
            definitions.find_map(|it| Some(get(&it.symbols)?.wrapping_add(it.bias)))
        };
        let (Some(runtime), Some(code_type), Some(evaluator)) = (
            variable(|it| it.runtime),
            variable(|it| it.code_type),
            &python.symbols.evaluator,
        ) else {
            return Err(unsupported(
                "a Python that lacks its usual symbols".to_owned(),
            ));
        };
        let evaluator =
            evaluator.start.wrapping_add(python.bias)..evaluator.end.wrapping_add(python.bias);
        Ok(Some(Interpreter {
            file: Some((file.clone(), python.bias)),
            binaries: Some(binaries.clone()),
            ..Interpreter::from_parts(layout, runtime, code_type, evaluator)
        }))
    }

    /// Whether a binary is CPython's program or library, or has that linked into it.
    pub fn is_interpreter(&mut self, binary: &Binary) -> bool {
        is_interpreter_path(binary.identity().path())
            || self
                .symbols_of(binary)
                .is_some_and(|it| it.evaluator.is_some())
    }

    fn symbols_of(&mut self, binary: &Binary) -> Option<Symbols> {
        if self.symbols.len() > MAX_REMEMBERED {
            self.symbols.clear();
        }
        self.symbols
            .entry(binary.id())
            .or_insert_with(|| Symbols::of(binary))
            .clone()
    }

    fn load(&mut self, mapping: &Mapping, binary: Binary) -> Option<Loaded> {
        let symbols = self.symbols_of(&binary)?;
        // A mapping has whole pages, so only an address that is known to be code tells how it lies to its segment.
        let file = binary.file()?;
        let code = (symbols.evaluator.clone())
            .or_else(|| file.section_range(".text"))?
            .start;
        let file_offset =
            (file.bytes_at(code).as_ptr().addr()).wrapping_sub(file.data().as_ptr().addr());
        let address = (file_offset as u64)
            .wrapping_sub(mapping.file_offset())
            .wrapping_add(mapping.range().start);
        let bias = mapping
            .range()
            .contains(&address)
            .then(|| address.wrapping_sub(code))?;
        Some(Loaded {
            binary,
            symbols,
            bias,
        })
    }
}

impl fmt::Debug for Finder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Finder").finish_non_exhaustive()
    }
}

/// CPython in one process, and in those that it forks.
#[derive(Clone, Debug)]
pub struct Interpreter {
    layout: Layout,
    runtime: u64,
    code_type: u64,
    evaluator: Range<u64>,
    /// With its load bias.
    file: Option<(ElfFile, u64)>,
    binaries: Option<Binaries>,
}

impl Interpreter {
    pub(crate) fn from_parts(
        layout: Layout,
        runtime: u64,
        code_type: u64,
        evaluator: Range<u64>,
    ) -> Self {
        Self {
            layout,
            runtime,
            code_type,
            evaluator,
            file: None,
            binaries: None,
        }
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The runtime address of `_PyRuntime`, which tells the interpreters of one process apart.
    pub fn runtime(&self) -> u64 {
        self.runtime
    }

    /// The runtime address of `PyCode_Type`.
    pub fn code_type(&self) -> u64 {
        self.code_type
    }

    /// The runtime addresses of `_PyEval_EvalFrameDefault`.
    pub fn evaluator(&self) -> Range<u64> {
        self.evaluator.clone()
    }

    /// The thread states of the main interpreter and of any others. A thread has one for each that it has run in.
    pub fn thread_states(&self, memory: &dyn Memory) -> ThreadStates {
        let list = |first: Option<u64>, next: u32| {
            let mut circle = Circle::default();
            let items = std::iter::successors(first, move |&item| read_word(memory, item, next));
            items.map_while(move |item| circle.visit(item).filter(|&item| item != 0))
        };
        let layout = &self.layout;
        let states = list(
            read_word(memory, self.runtime, layout.runtime_interpreters),
            layout.interpreter_next,
        )
        .take(MAX_THREAD_STATES)
        .flat_map(|interpreter| {
            list(
                read_word(memory, interpreter, layout.interpreter_threads),
                NEXT,
            )
        })
        .take(MAX_THREAD_STATES)
        .filter_map(|state| Some((state, read_word(memory, state, layout.thread_id)?)));
        ThreadStates(states.collect())
    }

    /// Whether a mapping is of no binary. Generated code has a module too, once its bytes are known.
    pub(crate) fn is_generated(&self, mapping: &Mapping) -> bool {
        let binary = |module| self.binaries.as_ref()?.by_handle(module);
        mapping.module().and_then(binary).is_none()
    }

    /// The memory, and the interpreter's file where that fails.
    pub(crate) fn with_constants<'a>(&'a self, memory: &'a dyn Memory) -> impl Memory + 'a {
        WithConstants(self, memory)
    }
}

/// Some names, and in 3.11 and 3.12 the code objects of the standard library, are static data that never changes. A core
/// dump or a BPF program lacks those of their pages that the process has not touched.
struct WithConstants<'a>(&'a Interpreter, &'a dyn Memory);

impl Memory for WithConstants<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        self.1.read(address, buffer)
            || self.0.file.as_ref().is_some_and(|(file, bias)| {
                let bytes = file
                    .bytes_at(address.wrapping_sub(*bias))
                    .get(..buffer.len());
                bytes.map(|bytes| buffer.copy_from_slice(bytes)).is_some()
            })
    }
}

/// The addresses of a process's thread states, for [`Reader::read`](crate::Reader::read).
#[derive(Clone, Debug, Default)]
pub struct ThreadStates(
    /// From the newest to the oldest, each with its `pthread_t`.
    Vec<(u64, u64)>,
);

impl ThreadStates {
    /// All of them.
    pub fn all(&self) -> Vec<u64> {
        self.0.iter().map(|&(state, _)| state).collect()
    }

    /// Those that are likely to be of the thread with this stack pointer. Reading another thread's does no harm, as
    /// its frames find no place in this one's trace.
    pub fn near(&self, sp: u64) -> Vec<u64> {
        // A `pthread_t` points just above its thread's stack. The main thread's stack lies above them all.
        let above = self
            .0
            .iter()
            .map(|&(_, thread)| thread)
            .filter(|&thread| thread > sp)
            .min();
        let likely = above.or(self.0.last().map(|&(_, thread)| thread));
        let states = self.0.iter().filter(|&&(_, thread)| Some(thread) == likely);
        states.map(|&(state, _)| state).collect()
    }
}
