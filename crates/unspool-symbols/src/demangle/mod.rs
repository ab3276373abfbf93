//! Readable names.

mod itanium;

use std::borrow::Cow;
use std::fmt::{self, Write};

use cpp_demangle::DemangleOptions;

/// A name that expands beyond this stays mangled. Back references let a short one grow without bound.
const MAX_DEMANGLED: usize = 64 << 10;

/// A Rust or C++ name as perf prints it: with no hash, parameters, return type or clone suffix.
/// Any other name comes back as it is.
pub fn demangle(name: &[u8]) -> Cow<'_, str> {
    // `from_utf8` is several times as fast.
    let text = str::from_utf8(name).map_or_else(|_| String::from_utf8_lossy(name), Cow::Borrowed);
    if !name.starts_with(b"_Z") && !name.starts_with(b"_R") {
        return text;
    }
    // Neither scheme uses `@`, which begins a version or `@plt`.
    let (mangled, suffix) = text.split_at(text.find('@').unwrap_or(text.len()));
    match rust(mangled).or_else(|| cpp(mangled)) {
        Some(plain) => Cow::Owned(plain + suffix),
        None => text,
    }
}

fn rust(mangled: &str) -> Option<String> {
    // The older scheme is a subset of C++'s, told apart by its last part: `h` and 16 hex digits.
    let mangled = match mangled.starts_with("_R") {
        true => mangled.split('.').next()?,
        false => memchr::memmem::find_iter(mangled.as_bytes(), "17h").find_map(|at| {
            let (hash, after) = mangled.as_bytes()[at + 3..].split_at_checked(16)?;
            (hash.iter().all(u8::is_ascii_hexdigit) && after.starts_with(b"E"))
                .then(|| &mangled[..at + 20])
        })?,
    };
    let mut plain = Bounded::for_name(mangled);
    write!(plain, "{:#}", rustc_demangle::try_demangle(mangled).ok()?).ok()?;
    Some(plain.0)
}

fn cpp(mangled: &str) -> Option<String> {
    let mangled = mangled.split('.').next()?;
    itanium::demangle(mangled).or_else(|| cpp_with_expressions(mangled))
}

fn cpp_with_expressions(mangled: &str) -> Option<String> {
    let symbol = cpp_demangle::Symbol::new(mangled).ok()?;
    let mut plain = Bounded::for_name(mangled);
    symbol
        .structured_demangle(
            &mut plain,
            &DemangleOptions::new().no_params().no_return_type(),
        )
        .ok()?;
    // cpp_demangle puts a comma before an empty parameter pack, and libiberty does not.
    let mut plain = plain.0;
    for (comma, without) in [(", , ", ", "), (", >", ">"), (", )", ")")] {
        while plain.contains(comma) {
            plain = plain.replace(comma, without);
        }
    }
    Some(plain)
}

struct Bounded(String);

impl Bounded {
    fn for_name(mangled: &str) -> Self {
        Self(String::with_capacity(mangled.len()))
    }
}

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_DEMANGLED {
            return Err(fmt::Error);
        }
        self.0.push_str(text);
        Ok(())
    }
}
