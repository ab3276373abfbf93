//! Names, inlined calls and lines.

use std::ffi::c_char;
use std::ptr::{NonNull, null};

use unspool_perf::Sample;
use unspool_symbols::{Detail, Names, Symbolizer};

use crate::boundary::{Outcome, create, destroy, failure, guard, path, required};
use crate::options::{read, settings};
use crate::problems::Problems;
use crate::{unspool_options, unspool_sample, unspool_space, unspool_status};

/// Turns addresses into names, and keeps a bounded number of tables to do so. Keep one for each
/// thread that names.
#[derive(Debug)]
pub struct unspool_symbolizer {
    symbolizer: Symbolizer,
    /// The last answer, and what it points to.
    names: unspool_names,
    functions: Vec<unspool_function>,
    text: Vec<u8>,
    problems: Problems,
}

/// One function at an address. Its text is UTF-8 from a file, and may hold control characters.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct unspool_function {
    /// Its name, or NULL.
    pub name: *const c_char,
    /// The path of its source file, or NULL.
    pub file: *const c_char,
    /// The line that it had reached, or zero.
    pub line: u32,
}

/// What is at an address. It is valid until the next call on the symbolizer.
#[derive(Debug, Default)]
#[repr(C)]
#[non_exhaustive]
pub struct unspool_names {
    /// The library's `sizeof(unspool_names)`, which tells what fields it has.
    pub size: usize,
    /// Those that were inlined there, innermost first, and then the one whose code it is.
    pub functions: *const unspool_function,
    /// How many: at least one.
    pub count: usize,
    /// How far into that last function's symbol the address lies.
    pub symbol_offset: u64,
    /// The binary's path, or a name such as `[kernel.kallsyms]` or `[unknown]`.
    pub path: *const c_char,
    /// The offset in that file. Elsewhere, mostly the runtime address.
    pub file_offset: u64,
}

/// Makes a symbolizer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_symbolizer_new(
    options: *const unspool_options,
    out: *mut *mut unspool_symbolizer,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe {
        create(out, || {
            let (search, options) = (settings(options)?.1, read(options)?);
            let temporary = path(options.symfs).unwrap_or("/".into()).join("tmp");
            let symbolizer = Symbolizer::new()
                .with_detail(if options.no_source {
                    Detail::Symbols
                } else {
                    Detail::Inlined
                })
                .with_demangling(!options.no_demangle)
                .with_jit_folders(path(options.binaries).into_iter().chain([temporary]))
                .with_search(search);
            Ok(unspool_symbolizer {
                symbolizer,
                names: unspool_names::default(),
                functions: Vec::new(),
                text: Vec::new(),
                problems: Problems::default(),
            })
        })
    }
}

/// Names a runtime address of an address space. For a frame, pass its lookup address. Generated
/// code is named by `perf-PID.map`, if the space was made from a running process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_symbolize(
    symbolizer: *mut unspool_symbolizer,
    space: *const unspool_space,
    address: u64,
    names: *mut *const unspool_names,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe {
        answer(symbolizer, names, |symbolizer| {
            Ok(required(space.as_ref(), "space")?.name(symbolizer, address))
        })
    }
}

/// Names a sample's frame, counted from zero, whether it is in a binary, the kernel or generated code.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_symbolize_frame(
    symbolizer: *mut unspool_symbolizer,
    sample: *const unspool_sample,
    index: usize,
    names: *mut *const unspool_names,
) -> unspool_status {
    // SAFETY: the header's rules. `internal` is the sample that the session is delivering.
    unsafe {
        answer(symbolizer, names, |symbolizer| {
            let sample = &*required(sample.as_ref(), "sample")?
                .internal
                .cast::<Sample<'_>>();
            let frame = sample.frames().get(index).ok_or_else(|| {
                failure(
                    unspool_status::UNSPOOL_ERROR_ARGUMENT,
                    format_args!("the sample has no frame {index}"),
                )
            })?;
            let address = frame.lookup_address();
            Ok(symbolizer.at_location(&sample.locate(address), sample.kernel(), address))
        })
    }
}

/// Names a runtime address of the running kernel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_symbolize_kernel(
    symbolizer: *mut unspool_symbolizer,
    address: u64,
    names: *mut *const unspool_names,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe {
        answer(symbolizer, names, |symbolizer| {
            Ok(symbolizer.in_kernel(address))
        })
    }
}

/// Stores in `text` a line for each table of names or debug file that could not be had since the last
/// call. The text may be empty, and is valid until the next call on the symbolizer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_symbolizer_problems(
    symbolizer: *mut unspool_symbolizer,
    text: *mut *const c_char,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let (this, text) = (
            required(symbolizer.as_mut(), "symbolizer")?,
            required(NonNull::new(text), "text")?,
        );
        let new = this.symbolizer.take_warnings();
        text.write(this.problems.text(new, this.symbolizer.file_warnings()));
        Ok(())
    })
}

/// Frees a symbolizer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_symbolizer_free(symbolizer: *mut unspool_symbolizer) {
    // SAFETY: the header's rules.
    unsafe { destroy(symbolizer) }
}

/// Keeps what `find` gives in the symbolizer, in C's form, and points `out` at it.
pub(crate) unsafe fn answer(
    symbolizer: *mut unspool_symbolizer,
    out: *mut *const unspool_names,
    find: impl FnOnce(&mut Symbolizer) -> Outcome<Names>,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let (this, out) = (
            required(symbolizer.as_mut(), "symbolizer")?,
            required(NonNull::new(out), "names")?,
        );
        let names = find(&mut this.symbolizer)?;
        this.keep(&names);
        out.write(&this.names);
        Ok(())
    })
}

impl unspool_symbolizer {
    fn keep(&mut self, names: &Names) {
        let texts = || {
            let of_functions = names
                .functions()
                .flat_map(|function| [function.name(), function.file()]);
            [Some(names.dso())].into_iter().chain(of_functions)
        };
        self.text.clear();
        for text in texts().flatten() {
            self.text.extend_from_slice(text.as_bytes());
            self.text.push(0);
        }
        let mut rest = &self.text[..];
        let mut next = |text: Option<&str>| {
            let kept = text.and_then(|text| rest.split_off(..text.len() + 1));
            kept.map_or(null(), |kept| kept.as_ptr().cast())
        };
        let path = next(Some(names.dso()));
        self.functions.clear();
        self.functions
            .extend(names.functions().map(|function| unspool_function {
                name: next(function.name()),
                file: next(function.file()),
                line: function.line().unwrap_or(0),
            }));
        self.names = unspool_names {
            size: size_of::<unspool_names>(),
            functions: self.functions.as_ptr(),
            count: self.functions.len(),
            symbol_offset: names.symbol_offset(),
            path,
            file_offset: names.dso_offset(),
        };
    }
}
