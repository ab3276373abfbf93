//! The fixed codes of the mangling, and their spelling.

pub(super) const SPECIAL: [(&str, &str); 6] = [
    ("Th", "non-virtual thunk to "),
    ("Tv", "virtual thunk to "),
    ("Tc", "covariant return thunk to "),
    ("TH", "TLS init function for "),
    ("TW", "TLS wrapper function for "),
    ("GTt", "transaction clone for "),
];

/// What follows `DF`.
const FLOATS: [(&str, &str); 7] = [
    ("16_", "_Float16"),
    ("32_", "_Float32"),
    ("64_", "_Float64"),
    ("128_", "_Float128"),
    ("32x", "_Float32x"),
    ("64x", "_Float64x"),
    ("16b", "std::bfloat16_t"),
];

/// The type that `codes` begins with, and the length of its code.
pub(super) fn builtin(codes: &[u8]) -> Option<(usize, &'static str)> {
    let name = match codes {
        [b'v', ..] => "void",
        [b'w', ..] => "wchar_t",
        [b'b', ..] => "bool",
        [b'c', ..] => "char",
        [b'a', ..] => "signed char",
        [b'h', ..] => "unsigned char",
        [b's', ..] => "short",
        [b't', ..] => "unsigned short",
        [b'i', ..] => "int",
        [b'j', ..] => "unsigned int",
        [b'l', ..] => "long",
        [b'm', ..] => "unsigned long",
        [b'x', ..] => "long long",
        [b'y', ..] => "unsigned long long",
        [b'n', ..] => "__int128",
        [b'o', ..] => "unsigned __int128",
        [b'f', ..] => "float",
        [b'd', ..] => "double",
        [b'e', ..] => "long double",
        [b'g', ..] => "__float128",
        [b'z', ..] => "...",
        [b'D', b'F', rest @ ..] => {
            let mut floats = FLOATS.iter();
            let (code, name) = floats.find(|(code, _)| rest.starts_with(code.as_bytes()))?;
            return Some((2 + code.len(), name));
        }
        [b'D', b'a', ..] => "auto",
        [b'D', b'c', ..] => "decltype(auto)",
        [b'D', b'h', ..] => "half",
        [b'D', b'n', ..] => "decltype(nullptr)",
        [b'D', b's', ..] => "char16_t",
        [b'D', b'i', ..] => "char32_t",
        [b'D', b'u', ..] => "char8_t",
        _ => return None,
    };
    Some((if codes[0] == b'D' { 2 } else { 1 }, name))
}

/// For the integer types whose literals need no cast.
pub(super) fn literal_suffix(code: u8) -> Option<&'static str> {
    Some(match code {
        b'i' => "",
        b'j' => "u",
        b'l' => "l",
        b'm' => "ul",
        b'x' => "ll",
        b'y' => "ull",
        _ => return None,
    })
}

pub(super) fn qualifiers(codes: &str) -> String {
    let words = [
        ('K', " const"),
        ('V', " volatile"),
        ('r', " restrict"),
        ('R', " &"),
        ('O', " &&"),
    ];
    words
        .iter()
        .filter(|(code, _)| codes.contains(*code))
        .map(|(_, word)| *word)
        .collect()
}

/// A class of the standard library: its usual name, the one before a constructor, and that constructor's.
pub(super) fn standard(code: &str) -> Option<(&'static str, &'static str, &'static str)> {
    Some(match code {
        "a" => ("std::allocator", "std::allocator", "allocator"),
        "b" => ("std::basic_string", "std::basic_string", "basic_string"),
        "s" => (
            "std::string",
            "std::basic_string<char, std::char_traits<char>, std::allocator<char> >",
            "basic_string",
        ),
        "i" => (
            "std::istream",
            "std::basic_istream<char, std::char_traits<char> >",
            "basic_istream",
        ),
        "o" => (
            "std::ostream",
            "std::basic_ostream<char, std::char_traits<char> >",
            "basic_ostream",
        ),
        "d" => (
            "std::iostream",
            "std::basic_iostream<char, std::char_traits<char> >",
            "basic_iostream",
        ),
        _ => return None,
    })
}

pub(super) fn cast(code: &str) -> &'static str {
    match code {
        "sc" => "static_cast<",
        "dc" => "dynamic_cast<",
        "rc" => "reinterpret_cast<",
        _ => "const_cast<",
    }
}

pub(super) fn operator(code: &str) -> Option<&'static str> {
    Some(match code {
        "nw" => " new",
        "na" => " new[]",
        "dl" => " delete",
        "da" => " delete[]",
        "aw" => " co_await",
        "ps" | "pl" => "+",
        "ng" | "mi" => "-",
        "ad" | "an" => "&",
        "de" | "ml" => "*",
        "co" => "~",
        "dv" => "/",
        "rm" => "%",
        "or" => "|",
        "eo" => "^",
        "aS" => "=",
        "pL" => "+=",
        "mI" => "-=",
        "mL" => "*=",
        "dV" => "/=",
        "rM" => "%=",
        "aN" => "&=",
        "oR" => "|=",
        "eO" => "^=",
        "ls" => "<<",
        "rs" => ">>",
        "lS" => "<<=",
        "rS" => ">>=",
        "eq" => "==",
        "ne" => "!=",
        "lt" => "<",
        "gt" => ">",
        "le" => "<=",
        "ge" => ">=",
        "ss" => "<=>",
        "nt" => "!",
        "aa" => "&&",
        "oo" => "||",
        "pp" => "++",
        "mm" => "--",
        "cm" => ",",
        "pm" => "->*",
        "pt" => "->",
        "cl" => "()",
        "ix" => "[]",
        _ => return None,
    })
}
